"""One function for each command. Its docstring is the command's line in `--help`."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from recsys.cli.installation import require_install_for, require_torchrec, version
from recsys.errors import UserError, blame


def train(
    overrides: list[str],
    multirun: bool,
    run: bool,
    cfg: str | None,
    resolve: bool,
    package: str | None,
    info: str | None,
    hydra_help: bool,
    **files: Any,
) -> None:
    """Train a model, or continue a run."""
    if (resolve or package) and not cfg:
        raise UserError("--resolve and --package go with --cfg job.")
    require_torchrec()
    from recsys.app import launching
    from recsys.config.library import Library

    library = Library(**files)
    if not (cfg or info or hydra_help):
        launching.launch(overrides, library, multirun or (False if run else None))
    elif _is_first_rank() and cfg:
        print(launching.settings_as_yaml(overrides, library, cfg, resolve, package))
    elif _is_first_rank():
        launching.ask_hydra(overrides, library, f"--info={info}" if info else "--hydra-help")


def inspect(file: str, overrides: list[str], config_dir: Path | None, output: Path | None) -> None:
    """Show what is detected in a file, and write a data config to edit."""
    from recsys.config.data_only import compose_data
    from recsys.data.schema_inference.inspection import inspect_file

    settings = compose_data(file, overrides, config_dir)
    with blame("data"):
        inspection = inspect_file(settings)
    _say(inspection.text)
    stem = re.sub(r"[^\w-]+", "_", Path(file).name.partition(".")[0]).strip("_")
    path = output or Path(f"{stem or 'data'}.yaml")
    if path.suffix not in (".yaml", ".yml"):
        raise UserError(f"--output {path}: a data config's name must end in .yaml.")
    if _is_first_rank():
        _say(_offer_config(path, inspection.config))


def prepare(overrides: list[str], **files: Any) -> None:
    """Read and encode the data ahead of time; train does it when needed."""
    require_torchrec()
    from recsys import app
    from recsys.config.library import Library

    app.prepare(overrides, config_dir=Library(**files))


def plan(overrides: list[str], **files: Any) -> None:
    """Show where each table would go; needs no GPU and allocates nothing."""
    require_torchrec()
    from recsys import app
    from recsys.config.library import Library

    _say(app.plan(overrides, config_dir=Library(**files)).render())


def _scoring(name: str, summary: str) -> Callable[..., None]:
    """The command whose flags are the arguments of a function of `app.scoring`."""

    def command(**arguments: Any) -> None:
        require_torchrec()
        from recsys.app import scoring

        getattr(scoring, name)(**arguments)

    command.__doc__ = summary
    return command


evaluate = _scoring("evaluate", "Compute a trained model's metrics, with intervals and by slice.")
compare = _scoring(
    "compare", "Tell whether one model is better than another, or the difference is noise."
)
explain = _scoring("explain", "Show each feature's importance, beside the size of its table.")
recommend = _scoring("recommend", "Write each user's best items, from a retrieval model.")
export = _scoring("export", "Write a self-contained folder to score with.")


def predict(source: Path, model_class: str | None, device: str, **arguments: Any) -> None:
    """Write a score for each row of a file."""
    from recsys.serving import predicting
    from recsys.serving.export import manifest_of
    from recsys.storage import resolve_path

    is_plain = os.environ.get("WORLD_SIZE", "1") == "1" and not model_class and device != "cuda"
    manifest = manifest_of(folder := resolve_path(source)) if is_plain else {}
    if manifest.get("graph") and not (
        manifest.get("recommender") and arguments["extend_histories"]
    ):
        predicting.predict(folder, **arguments)
    else:
        _scoring("predict", "")(source=source, model_class=model_class, device=device, **arguments)


def vectors(folder: Path, role: str, output: Path) -> None:
    """Write each item's or user's vector, for a vector database."""
    from recsys.serving import Scorer
    from recsys.storage import resolve_path

    if _is_first_rank():
        count = Scorer.load(folder).write_vectors(role, output)
        print(f"Wrote {count:,} vectors to {resolve_path(output)}.")


def serve(**flags: Any) -> None:
    """Answer requests for scores and recommendations over HTTP."""
    from recsys.serving.server import running

    running.serve(server_options(**flags))


def server_options(**flags: Any) -> Any:
    """Check the flags of `serve`, and import the classes that they name."""
    from recsys.serving.server.options import ServerOptions

    for name in ("model_class", "ranker_class"):
        if flags[name] is not None:
            require_install_for(f"serve --{name.replace('_', '-')}")
            require_torchrec()
            from recsys.inference.load import import_model_class

            flags[name] = import_model_class(flags[name])
    return ServerOptions(**flags, version=version())


def report(runs: list[Path], output: Path | None) -> None:
    """Write an HTML page about a run, or one that compares several."""
    from recsys.runs.report import write_report
    from recsys.storage import resolve_path

    runs, output = list(map(resolve_path, runs)), output and resolve_path(output)
    default = runs[0] / "report.html" if len(runs) == 1 else Path("comparison.html")
    if _is_first_rank():
        print(f"Wrote {write_report(runs, output or default)}")


def cache(prune: bool) -> None:
    """List the prepared data and downloads, or remove what no run uses."""
    from recsys.cli.cache import describe_cache, prune_cache

    if _is_first_rank():
        print(prune_cache() if prune else describe_cache())


def doctor() -> int:
    """Check versions, devices and a collective."""
    from recsys.cli.doctor import examine

    text, healthy = examine()
    _say(text)
    return 0 if healthy else 1


def _offer_config(path: Path, text: str) -> str:
    """Write a data config, but never over one that may hold a user's edits."""
    from recsys.storage import writing

    with writing(path):
        if path.exists() and path.read_bytes() != text.encode():
            return (
                f"\nWarning: no config was written. {path} exists already, and differs from what "
                "is shown above. Delete it and run this again, or add --output NEW.yaml"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
    return f"\nWrote {path}. Edit it, then: recsys train {shlex.quote(f'data={path}')}"


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _say(text: str) -> None:
    if _is_first_rank():
        print(text)
