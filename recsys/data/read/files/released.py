"""The files that a run of format 1 was trained on. It continues on them, so this rule is fixed."""

import glob
import re
from pathlib import Path

_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e).*|.*\.(md|crc)", re.IGNORECASE)


def released_files(path: Path) -> set[Path]:
    # Path.glob takes no absolute pattern.
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files: set[Path] = set()
    for match in matches:
        if match.is_dir():
            files.update(
                file
                for file in match.rglob("*")
                if file.is_file()
                and not any(map(_NOT_DATA.fullmatch, file.relative_to(match).parts))
            )
        elif match.is_file() and (match == path or not _NOT_DATA.fullmatch(match.name)):
            files.add(match)
    return files
