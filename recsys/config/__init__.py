"""Typed settings, composed from YAML files and `key=value` arguments."""

from typing import TYPE_CHECKING

from recsys.lazy import on_first_use

if TYPE_CHECKING:
    from recsys.config.composing import Config, ConfigFiles, build_option, compose, options
    from recsys.data.datasets.described import DescribedData

__all__ = ["Config", "ConfigFiles", "DescribedData", "build_option", "compose", "options"]

__getattr__ = on_first_use(
    __name__,
    {
        "composing": ["Config", "ConfigFiles", "build_option", "compose", "options"],
        "schema": ["DescribedData"],
    },
)
