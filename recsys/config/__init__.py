"""Typed settings, composed from YAML files and `key=value` arguments."""

from recsys.config.composing import Config, ConfigFiles, build_option, compose, options
from recsys.data.datasets.described import DescribedData

__all__ = ["Config", "ConfigFiles", "DescribedData", "build_option", "compose", "options"]
