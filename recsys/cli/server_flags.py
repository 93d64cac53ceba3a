"""From the flags of `recsys serve` to the server's options."""

from typing import Any

from recsys.cli import installation
from recsys.serving.server.options import ServerOptions


def server_options(**flags: Any) -> ServerOptions:
    """Check the flags, and import the classes that they name."""
    for name in ("model_class", "ranker_class"):
        if flags[name] is not None:
            installation.require_install_for(f"serve --{name.replace('_', '-')}")
            installation.require_torchrec()
            from recsys.inference.load import import_model_class

            flags[name] = import_model_class(flags[name])
    return ServerOptions(**flags, version=installation.version())
