"""Where the server listens, and whether it may."""

import errno
import ipaddress
import os
import socket
from typing import Any

from recsys.errors import UserError
from recsys.serving.server.options import TOKEN_VARIABLE, ServerOptions


def permitted_address(options: ServerOptions) -> tuple[socket.AddressFamily, Any]:
    """Resolve the host, and refuse one that others could reach without a token.

    A name is resolved once, so that the address that is judged is the one that is bound.
    """
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {options.host!r} is not an address: {error}.") from None
    # `localhost` may name ::1 first, where clients expect 127.0.0.1.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if ipaddress.ip_address(address[0]).is_loopback or options.token or options.allow_anonymous:
        return family, address
    raise UserError(
        f"--host {options.host} lets other machines connect. Set {TOKEN_VARIABLE} to a secret that "
        "clients send as `Authorization: Bearer SECRET`, or pass --allow-anonymous."
    )


def listen(options: ServerOptions) -> socket.socket:
    """Open the server's socket."""
    family, address = permitted_address(options)
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        hint = " Choose another --port, or 0 for a free one." * (error.errno == errno.EADDRINUSE)
        raise UserError(
            f"Could not listen on port {options.port} of {options.host}: "
            f"{os.strerror(error.errno or 0)}.{hint}"
        ) from None


def url_of(listener: socket.socket) -> str:
    """Return the URL at which a socket listens."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
