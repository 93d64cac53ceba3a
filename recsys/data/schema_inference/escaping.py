"""Text in a config file, where `${...}` would be filled in and `???` marks a missing value."""

import re

_OPENING = re.compile(r"(\\*)\$\{")
_MISSING = re.compile(r"\\*\?\?\?")


def escaped(text: str) -> str:
    """Text that a config reads back as it is."""
    return "\\" + text if _MISSING.fullmatch(text) else _OPENING.sub(r"\1\1\\${", text)


def is_literal(text: str) -> bool:
    """Whether it holds nothing to fill in."""
    return all(len(slashes) % 2 for slashes in _OPENING.findall(text))


def unescaped(text: str) -> str:
    """The reverse of `escaped`. Text with something to fill in stays as it is."""
    if _MISSING.fullmatch(text):
        return text.removeprefix("\\")
    if not is_literal(text):
        return text
    return _OPENING.sub(lambda match: match[1][: len(match[1]) // 2] + "${", text)
