"""`tracking=mlflow`: a mirror of a run's settings, metrics and report.

The run's folder stays the record. A thread sends what the tracker lacks, and tries again after a
failure, so training never waits for the tracker and never stops with it.
"""

import importlib
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from recsys import distributed
from recsys.errors import UserError, require
from recsys.runs.record import FORMAT, json_safe
from recsys.storage import checksum
from recsys.storage.formats import flatten

_NOTE, _KEY_TAG, _FOLDER_TAG = "tracking.json", "recsys.key", "recsys.run_dir"
_FILES = ("config.yaml", "plan.txt", "summary.json", "report.html")
_SECONDS_BETWEEN_SENDS, _SECONDS_AT_THE_END, _SECONDS_AT_A_STOP = 5.0, 30.0, 5.0
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its own retries would take minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    # It refuses a `file:` address without this.
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_SIGNS = str.maketrans({"@": "_at_", ">": "_gt_", "<": "_lt_", "=": "_eq_"})


def without_secrets(uri: str) -> str:
    """With no user, password, query or fragment. A password may hold any character."""
    return re.split("[?#;]", re.sub(r"(?s)(?<=://)(?!/).*@|\A[^/]*@", "", uri))[0]


@dataclass(frozen=True)
class Tracking:
    """A tracker that mirrors the run's settings, metrics and report."""

    kind: Literal["mlflow"] = "mlflow"
    """The tracker."""
    uri: str | None = None
    """Its address; by default `$MLFLOW_TRACKING_URI`."""
    experiment: str = "recsys"
    """The experiment that holds the run, which is made if need be."""
    name: str | None = None
    """The run's name there; by default its folder."""
    tags: dict[str, str] = field(default_factory=dict)
    """More tags for the run."""

    def __post_init__(self) -> None:
        problem = (
            "holds a password, a user or a query, which would be stored and shown. Leave it out, "
            "and put the address in MLFLOW_TRACKING_URI or a password in MLFLOW_TRACKING_PASSWORD."
        )
        require(without_secrets(self.uri or "") == (self.uri or ""), "uri", "...", problem)
        require(bool(self.experiment), "experiment", self.experiment, "must not be empty.")

    def address(self) -> str:
        """It raises unless tracking could start."""
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        try:
            mlflow = importlib.import_module("mlflow")
        except ImportError:
            raise UserError("tracking=mlflow needs MLflow: pip install mlflow-skinny") from None
        uri = self.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
        problem = "needs an address such as http://127.0.0.1:5000, here or in MLFLOW_TRACKING_URI."
        has_scheme = "://" in uri or uri.startswith(("databricks", "file:"))
        require(has_scheme, "tracking.uri", self.uri, problem)
        shown = without_secrets(uri)
        problem = "a server's address can't have a query. Put a token in MLFLOW_TRACKING_TOKEN."
        require(not re.match(r"https?:.*\?", uri), "MLFLOW_TRACKING_URI", shown, problem)
        try:
            # The client of a database server would connect, and wait for one that is down.
            if not uri.startswith(("postgresql", "mysql", "mssql")):
                mlflow.MlflowClient(uri)
        except Exception as error:
            raise UserError(
                f"MLflow can't use the address {shown}. Give that of a server, such as "
                f"tracking.uri=http://127.0.0.1:5000. The cause: {_reason(error, uri)}"
            ) from None
        return uri


class Tracker:
    """For rank 0. `lines` are those that the run's metrics log holds already."""

    def __init__(
        self, settings: Tracking, run: Path, config: Mapping[str, Any], lines: Sequence[Any]
    ) -> None:
        self._settings, self._uri, self._run = settings, settings.address(), run
        self._shown = without_secrets(self._uri)
        self._params = {_name(key): _text(value) for key, value in flatten(config, ".")}
        self._lines, self._sent = [(line, time.time()) for line in lines], 0
        if not lines or not (run / _NOTE).exists():  # A run that starts over is a new one there.
            FORMAT.write(run / _NOTE, {"format": FORMAT.version, "key": uuid.uuid4().hex})
        self._key = FORMAT.read(run / _NOTE)["key"]
        self._client: Any = None
        self._id, self._status, self._is_down = "", "RUNNING", False
        self._there: dict[tuple[str, int], float] = {}
        self._ended, self._done = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="tracking", daemon=True)
        self._thread.start()

    def add(self, line: dict[str, Any]) -> None:
        self._lines.append((json_safe(line), time.time()))

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        stopped = kind in (SystemExit, KeyboardInterrupt)
        self._status = "KILLED" if stopped else "FAILED" if kind else "FINISHED"
        self._ended.set()
        self._thread.join(_SECONDS_AT_A_STOP if kind else _SECONDS_AT_THE_END)
        if not self._done:
            way = f"Run it again with run_dir={self._run} to send the rest."
            distributed.warn(f"MLflow lacks some of this run. {way}")

    def _work(self) -> None:
        while True:
            is_last = self._ended.is_set()
            try:
                self._send(is_last)
                self._is_down, self._done = False, is_last
            except Exception as error:
                if not self._is_down:
                    reason = _reason(error, self._uri)
                    distributed.warn(
                        f"MLflow at {self._shown} fails, and training goes on: {reason}"
                    )
                self._is_down = True
            if is_last:
                return
            self._ended.wait(_SECONDS_BETWEEN_SENDS)

    def _send(self, is_last: bool) -> None:
        from mlflow.entities import Metric

        self._id = self._id or self._open()
        lines, status = self._lines[self._sent :], self._status
        points = [(*point, moment) for line, moment in lines for point in _points(line)]
        if is_last and status == "FINISHED":
            summary = FORMAT.read(self._run / "summary.json")
            last = {"best": summary.get("valid", {}), "test": summary.get("test", {})}
            last["test_frozen"] = summary.get("test_frozen", {})
            points += [(*it, time.time()) for it in _points({"step": summary["best_step"], **last})]
        fresh = [
            Metric(key, value, int(1000 * moment), step)
            for key, step, value, moment in points
            if self._is_news(key, step, value)
        ]
        try:
            if fresh:
                self._client.log_batch(self._id, metrics=fresh, synchronous=True)
        except Exception:
            self._id = ""  # Some may have arrived, so look again.
            raise
        self._sent += len(lines)
        if is_last:
            for name in (name for name in _FILES if (self._run / name).exists()):
                self._client.log_text(self._id, (self._run / name).read_text("utf-8"), name)
            self._client.set_terminated(self._id, status)

    def _is_news(self, key: str, step: int, value: float) -> bool:
        """A run that was killed makes its last lines again, all but their speed the same."""
        there = self._there.get((key, step))
        return there is None or (there != value and not key.endswith("rows_per_second"))

    def _open(self) -> str:
        """Find the run there or make it, and learn which of its points are there already."""
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag
        from mlflow.exceptions import MlflowException

        self._client = client = MlflowClient(self._uri)
        settings = self._settings
        if client.get_experiment_by_name(settings.experiment) is None:
            with suppress(MlflowException):  # Another run of a sweep may be quicker.
                client.create_experiment(settings.experiment)
        experiment = client.get_experiment_by_name(settings.experiment)
        if experiment is None:
            raise UserError(f"The experiment {settings.experiment} could not be made.")
        folder = str(self._run.resolve())
        # A copy of a run's folder is a run of its own.
        key = uuid.uuid5(uuid.UUID(self._key), folder).hex
        found = client.search_runs([experiment.experiment_id], f"tags.`{_KEY_TAG}` = '{key}'")
        run = (
            found[0] if found else client.create_run(experiment.experiment_id, tags={_KEY_TAG: key})
        )
        name, then = run.info.run_id, run.data.params
        client.update_run(name, "RUNNING", settings.name or str(self._run))
        # MLflow's parameters can't change, as a continued run's epochs may.
        changed = {f"now.{k}": v for k, v in self._params.items() if then.get(k, v) != v}
        changed = {f"now.{k}": v for k, v in then.items() if f"now.{k}" in run.data.tags} | changed
        tags = {**changed, _FOLDER_TAG: folder, **settings.tags}
        client.log_batch(
            name,
            params=[Param(*item) for item in self._params.items() if item[0] not in then],
            tags=[RunTag(_name(tag), value) for tag, value in tags.items()],
            synchronous=True,
        )
        history = (it for key in run.data.metrics for it in client.get_metric_history(name, key))
        self._there = {(it.key, it.step): it.value for it in history}
        if urlsplit(self._uri).scheme in ("http", "https"):
            page = f"#/experiments/{experiment.experiment_id}/runs/{name}"
            distributed.say(f"Tracking in {self._shown.rstrip('/')}/{page}")
        return name


def _points(line: Mapping[str, Any]) -> Iterator[tuple[str, int, float]]:
    for key, value in flatten(line, "/"):
        if key != "step" and isinstance(value, int | float):
            yield _name(key), line["step"], float(value)


def _reason(error: Exception, uri: str) -> str:
    """A library may quote the whole address or any part of it, decoded or not."""
    shown = without_secrets(uri)
    text = str(error).replace(uri, shown)
    parts = set(re.split("[:/@?#;&=]", uri)) - set(re.split("[:/]", shown)) - {""}
    for part in sorted(parts | set(map(unquote, parts)), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", "...", text)
    return " ".join(text.split())[:300]


def _name(key: str) -> str:
    """One that MLflow allows. A checksum keeps those apart that had to be changed for it."""
    key = re.sub(r"@(?=\d+$)", "_at_", key)
    name = re.sub(r"[^\w./ -]|(?<![^/])[./]|/$", "_", key.translate(_SIGNS)[:230])
    return name if name == key else f"{name}-{checksum(key.encode())[:6]}"


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:6000]
