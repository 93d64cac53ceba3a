"""Bringing what an earlier release stored up to today's formats, in memory.

No other module knows that there were earlier releases. Each function takes stored JSON and its
folder, and returns the JSON as this release would have written it. No file is changed. Behaviour
that a stored model relies on becomes an ordinary setting.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_FEATURE_DEFAULTS = {"kind": "id", "columns": [], "positives_only": False}
_FEATURE_DEFAULTS |= {"transform": "auto", "buckets": 32}
_RUN_DEFAULTS: Json = {"dense_init": "default", "loss": None, "schedule.patience": 1}
_RUN_DEFAULTS |= {"trainer.watch": None, "trainer.min_gain": 0.0}
_TOWER_KEYS = {f"model.{it}" for it in ("output_dim", "temperature", "user_side", "item_side")}
_SEQUENCE_KEYS = {f"model.{it}" for it in ("layers", "heads", "negatives", "times", "item_side")}


def encoder(stored: Json, folder: Path) -> Json:
    """`encoder.json` of format 1 or 2."""
    schema, features = dict(stored["schema"]), dict(stored["features"])
    is_first = schema.pop("revision", 1) == 1
    for key in ("revision", "former_names"):
        features.pop(key, None), schema.pop(key, None)
    schema["formats"] = _column_formats(schema.pop("notation", {}), stored["spellings"])
    schema["reading"] = schema["reading"] | {"by_value": not is_first, "code_page": "cp1252"}
    schema |= {"hides_held_out": False, "allows_guests": False, "side_numbers": not is_first}
    schema["cataloged"] = not schema.get("streamed")
    features["side_numbers"] = not is_first
    if is_first:
        schema |= _with_ascii_names(schema)
    columns = {*schema["inferred"], *schema["roles"].values(), *schema["joined"].values()}
    for spec in (*schema["features"].values(), *schema["labels"].values()):
        columns |= {spec["column"], spec.get("weights"), *spec.get("columns", ())}
    follows = stored.get("follows", {})
    added = {
        **{key: [] for key in ("grown", "latest", "latest_before")},
        "refit_of": None,
        "popularity_window": None,
        "live_period": 0,
        "horizons": [-(2**63)] * 2,
        **dict.fromkeys(("item_rows", "draws_met_items", "newest_first"), False),
        "follows": follows,
        "item_columns": [column for column, role in follows.items() if role == "item"],
        "log_columns": sorted(columns - {None, *schema["joined"]}),
    }
    trained_on = stored.get("trained_on") and stored["trained_on"] | {"kept": 0}
    return added | stored | {"schema": schema, "features": features, "trained_on": trained_on}


def _column_formats(notation: dict[str, dict[str, str]], learned: dict[str, str]) -> Json:
    formats: dict[str, Json] = {}
    for key, value in learned.items():
        aspect, _, column = key.partition(" of ")
        if name := {"decimal": "decimal", "order": "date_order"}.get(aspect):
            formats.setdefault(column, {})[name] = value
    for column, aspects in notation.items():
        for aspect, value in aspects.items():
            formats.setdefault(column, {}).update(_format_fields(aspect, value))
    return formats


def _format_fields(aspect: str, value: str) -> Json:
    match aspect, value.split():
        case "mark", [mark, *beside]:
            return {"decimal": mark, "mixed_decimals": bool(beside)}
        case "ids", ["booleans", *words]:
            return {"booleans": words}
        case "ids", ["digits" | "places" as key, count]:
            return {key: int(count)}
        case "lists", _ if value.startswith("stored:"):
            return {"enclosed": True, "separators": value.removeprefix("stored:")}
    flag = {"ids": "iso_times", "lists": "enclosed"}
    flag |= {"key": "may_be_absent", "words": "words_are_missing"}
    return (
        {flag[aspect]: True}
        if aspect in flag
        else {{"order": "date_order"}.get(aspect, aspect): value}
    )


def _with_ascii_names(schema: Json) -> Json:
    """Format 1 named features and tables in ASCII, with a header's `:type`."""

    def named(given: str) -> str:
        return re.sub(r"[^A-Za-z0-9_-]", "_", given)

    specs = schema["features"]
    givens = [name for decision in schema["inferred"].values() for name in decision["features"]]
    givens += [
        given for spec in specs.values() for given in (spec["column"], spec["table"]) if given
    ]
    return {
        "names": {it: named(it) for it in givens if named(it) in {*specs, *schema["tables"]}},
        "features": {
            name: spec | {"table": spec["table"] and named(spec["table"])}
            for name, spec in specs.items()
        },
    }


def dataset(stored: Json, folder: Path) -> Json:
    """`dataset.json` of format 1 or 2."""
    return stored | {"identity": _data_identity(stored["identity"])}


def unsealed_sizes(folder: Path) -> Path:
    """The file in which a cache entry of format 1 has sizes, and no checksums."""
    return folder / "sizes.json"


def _data_identity(identity: Json) -> Json:
    """The default split was the random one, and each feature had all of its keys."""
    identity = {"data.split": '"random"'} | identity
    if "data.features" in identity:
        features = {
            name: {key: it for key, it in spec.items() if it != _FEATURE_DEFAULTS.get(key)}
            for name, spec in json.loads(identity["data.features"]).items()
        }
        identity["data.features"] = json.dumps(features)
    return identity


def checkpoint(stored: Json, folder: Path) -> Json:
    """`manifest.json` of format 1, which lay on a disk, or of format 2, which lay in a store."""
    identity = dict(stored["identity"])
    for key in [key for key in identity if re.fullmatch(r"tables\.[^.]+\.optimizer\.lr", key)]:
        rule = key.removesuffix("lr")
        identity.setdefault(f"{rule}reach", "touched")
        if f"{rule}max_norm" in identity:
            identity.setdefault(f"{rule}half_life", None)
        if f"{rule}beta1" in identity:
            identity.setdefault(f"{rule}weight_decay_mode", "decoupled")
    if "model._target_" in identity:  # What `recsys.save` wrote has no run.
        files = folder / stored.get("attempt", "")
        identity = _model(_RUN_DEFAULTS | _data_identity(identity), files)
    progress = {key.replace("journal", "metrics_log"): it for key, it in stored["progress"].items()}
    return {"attempt": "", "part_bytes": 0} | stored | {"identity": identity, "progress": progress}


def export(stored: Json, folder: Path) -> Json:
    """`model.json` of format 1, which had no checksums and no graph, or of format 2."""
    added: Json = {"unread": [], "refitted": False, "sealed": stored["format"] > 1}
    if stored["format"] == 1:
        added["no_graph"] = "it has no graph; export the run again"
    return (
        added | stored | ({"model": _model(stored["model"], folder)} if "model" in stored else {})
    )


def _model(spec: Json, folder: Path) -> Json:
    added: Json = {"model.negatives": 0} if spec.keys() >= _TOWER_KEYS else {}
    added |= {"model.user_side": []} if spec.keys() >= _SEQUENCE_KEYS else {}
    rename = _renaming(folder)
    return added | {key: rename(it) if key.startswith("model.") else it for key, it in spec.items()}


def _renaming(folder: Path) -> Callable[[Any], Any]:
    """In format 2, a model's lists of features could use the names of format 1."""

    def rename(value: Any) -> Any:
        if not (isinstance(value, list) and any("_" in str(it) for it in value)):
            return value
        try:
            features = json.loads(next(folder.rglob("encoder.json")).read_bytes())["features"]
        except (StopIteration, OSError, ValueError, KeyError):
            return value  # Opening the encoder reports that.
        names = {former: now for now, former in features.get("former_names", {}).items()}
        parts = (str(it).partition(":") for it in value)
        return [
            names[a] + b + c if a in names else it
            for it, (a, b, c) in zip(value, parts, strict=True)
        ]

    return rename


def config(stored: Json, folder: Path) -> Json:
    """A run's `config.yaml` of format 1. Keys that it lacks have their defaults, but for two."""
    rename, model = _renaming(folder / "checkpoints"), stored.get("model")
    changed = (
        {"model": {key: rename(it) for key, it in model.items()}} if isinstance(model, dict) else {}
    )
    if isinstance(data := stored.get("data"), dict) and "time" in data:
        changed["data"] = {"counters": "none"} | data
    return stored | changed | {"trainer": {"refit": False} | (stored.get("trainer") or {})}


def analysis(stored: Json) -> Json:
    """What `evaluate` or `explain` stored, which said "part" for split, "worth" for importance."""
    features = [{"importance": it.get("worth")} | it for it in stored.get("features", ())]
    rows = re.sub(r"^the (valid|test) part\b", r"the \1 split", stored.get("on", ""))
    return stored | {"on": rows, "features": features}


def stream_position(rows: list[list[int]], begun: int | None) -> Iterator[tuple[int, ...]]:
    """The files of a stream's position of format 1, of which `begun` was not finished.

    It knew a file by its first MiB. They get no time, so those that are still there are read anew.
    """
    unknown, in_progress, done = -1, 0, 1
    for name, size, _, digest, before, count, skipped in sorted(rows, key=lambda r: r[0] == begun):
        stamp = name, 0, size, unknown, min(size, 2**20), digest, unknown
        state, before = (in_progress, before) if name == begun else (done, count)
        yield *stamp, state, before, count, unknown, skipped
