"""Typed settings, composed from YAML files and `key=value` arguments."""

from recsys.config.composing import Config, build_option, compose, options
from recsys.config.schema import DescribedData

__all__ = ["Config", "DescribedData", "build_option", "compose", "options"]
