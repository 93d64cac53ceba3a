"""A model's architecture as JSON, and back, without importing anything that the JSON names."""

import inspect
from functools import partial
from typing import Any

from recsys.errors import UserError, require
from recsys.features import Features
from recsys.models.base import Inputs, Model, build_model

_PACKAGE = "recsys.models"
_CLASS_KEY = "model._target_"


def class_name(cls: type) -> str:
    """The dotted name that is stored: for ours, the public one, which outlives a file's move."""
    module = _PACKAGE if cls.__module__.startswith(f"{_PACKAGE}.") else cls.__module__
    return f"{module}.{cls.__qualname__}"


def model_spec(model: Model) -> dict[str, Any]:
    """The settings that shape `model`, by their config keys. Defaults too, as they may change."""
    args, kwargs = model._given
    bound = inspect.signature(type(model).__init__).bind(model, *args, **kwargs)
    bound.apply_defaults()
    arguments = {}
    for name, value in list(bound.arguments.items())[2:]:
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments.update(value)
        elif kind is not inspect.Parameter.VAR_POSITIONAL:
            arguments[name] = value
    inputs = model.inputs
    return {
        _CLASS_KEY: class_name(type(model)),
        **{f"model.{name}": _plain(name, value) for name, value in arguments.items()},
        "embedding_dim": inputs.embedding_dim,
        **{f"tables.{name}.dim": width for name, width in inputs.widths_given.items()},
    }


def _plain(name: str, value: object) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(name, entry) for entry in value]
    problem = (
        "a model's settings are stored with its weights, so each must be a number, string, "
        "boolean, null or a list of those."
    )
    require(isinstance(value, int | float | str | None), f"model.{name}", value, problem)
    return value


def _subclasses(cls: type[Model]) -> list[type[Model]]:
    return [found for child in cls.__subclasses__() for found in (child, *_subclasses(child))]


def model_from_spec(
    spec: dict[str, Any], features: Features, model_class: type[Model] | None = None
) -> Model:
    """A fresh model with tables on `meta`. A user's own class must be handed in.

    Keys of `spec` that `model_spec` doesn't make are passed over.
    """
    stored = str(spec[_CLASS_KEY])
    keys = [key for key in spec if key.startswith("model.") and key != _CLASS_KEY]
    arguments = {key.removeprefix("model."): spec[key] for key in keys}
    ours = {class_name(cls): cls for cls in _subclasses(Model)}
    if model_class is None and not (stored.startswith(f"{_PACKAGE}.") and stored in ours):
        raise UserError(
            f"This model's class is {stored!r}, which is not one of this version of recsys. "
            "Loading never imports what a file names: if you trust that class, name it yourself "
            "with --model-class, or model_class= in Python."
        )
    cls = model_class or ours[stored]
    if cls.__name__ != stored.rpartition(".")[2]:
        raise UserError(f"The model's class is {stored!r}, but {class_name(cls)!r} was given.")
    try:
        inspect.signature(cls.__init__).bind(None, None, **arguments)
    except TypeError as error:
        raise UserError(f"The stored settings don't fit {class_name(cls)}: {error}.") from None
    inputs = Inputs(
        features,
        spec["embedding_dim"],
        lambda name, default: spec.get(f"tables.{name}.dim", default),
    )
    return build_model(partial(cls, **arguments), inputs, seed=0)
