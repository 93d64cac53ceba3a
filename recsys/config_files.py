"""Where the YAML files of settings lie. It needs neither torch nor Hydra, for `--help`'s sake."""

from collections.abc import Sequence
from pathlib import Path

from recsys.errors import UserError


def shipped_configs() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def config_folders(config_dir: str | Path | None, config_path: str | Path | None) -> list[Path]:
    """In the order that they are searched."""
    folders = []
    for flag, given in (("--config-path", config_path), ("--config-dir", config_dir)):
        if given is not None:
            folders.append(Path(given).expanduser().resolve())
            if not folders[-1].is_dir():
                raise UserError(f"{flag} {given}: there is no such folder.")
    return [*folders, shipped_configs()]


def options_in(folders: Sequence[Path], group: str) -> list[str]:
    """The names of a config group's YAML files in these folders."""
    return sorted(
        {
            path.relative_to(folder / group).with_suffix("").as_posix()
            for folder in folders
            for path in (folder / group).rglob("*.yaml")
        }
    )
