"""Lengths of time as people write them, such as `90s`, `6h` or `1.5d`."""

import math
import re

from recsys.errors import SettingError

_UNITS = {"w": 7 * 86400, "d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1, "": 1}
_LONGEST = 10**12


def seconds_of(key: str, duration: float | str) -> float:
    """The seconds of a setting's value. A bare number is seconds, and `inf` is for ever."""
    found = re.fullmatch(rf"(inf|\d*\.?\d+(?:e[-+]?\d+)?) ?({'|'.join(_UNITS)})", str(duration))
    if found is None:
        problem = "is not a length of time. Write it like 30s, 15m, 6h, 7d or 2w"
        raise SettingError(key, duration, problem)
    return min(float(found[1]) * _UNITS[found[2]], _LONGEST)


def spelled(seconds: float) -> str:
    """In the largest unit that it fills, but for weeks."""
    if seconds >= _LONGEST:
        return "for ever"
    unit = next((it for it in ("d", "h", "m") if seconds >= _UNITS[it]), "s")
    return f"{seconds / _UNITS[unit]:.4g}{unit}"


def rounded(seconds: float) -> float:
    """The nearest power of two, in days, hours, minutes or seconds."""
    unit = next((_UNITS[it] for it in ("d", "h", "m") if seconds >= 0.75 * _UNITS[it]), 1)
    return float(unit * 2.0 ** round(math.log2(seconds / unit)))
