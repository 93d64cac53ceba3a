"""`tracking=mlflow`, against MLflow's own server on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from recsys import cli
from recsys.app.training import train_config
from recsys.config import compose
from recsys.errors import UserError
from recsys.training.step import TrainingStep
from recsys.training.tracking import Tracker, Tracking, _name
from tests.support.ranks import run_ranks
from tests.support.runs import config_of, lines_of, write_log


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def mlflow_server(folder, port):
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", "--backend-store-uri=sqlite:///mlflow.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "server.log").open("w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        server = subprocess.Popen(command, cwd=folder, env=environment, **options)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as api:
            while True:
                assert server.poll() is None, (folder / "server.log").read_text()
                with contextlib.suppress(httpx.TransportError):
                    api.get("/health")
                    break
                time.sleep(0.2)
            yield api
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _train(settings, folder, *more, crash_at=None):
    take = TrainingStep.take

    def crashing(self, number, *batches, **options):
        if number == crash_at:
            raise UserError("A crash.")
        return take(self, number, *batches, **options)

    errors = folder.with_suffix(".err")
    with pytest.MonkeyPatch.context() as patch, errors.open("a") as file:
        patch.setattr(TrainingStep, "take", crashing)
        with contextlib.redirect_stderr(file), contextlib.suppress(UserError):
            return train_config(config_of(settings, folder, *more))


def _crash(settings, folder):
    return _train(settings, folder, crash_at=8)


@pytest.mark.services
def test_one_run_there_holds_each_point_once_through_an_outage_and_a_crash(tmp_path, port):
    settings = [*write_log(tmp_path / "log.csv"), "tracking=mlflow", "tracking.tags.team=shop"]
    settings += [f"tracking.uri=http://127.0.0.1:{port}", "trainer.log_every=1"]
    settings += ["checkpoint.every=5", "trainer.max_steps=9"]
    folder = tmp_path / "run"
    [summary] = run_ranks(1, _train, settings, folder, "trainer.max_steps=3")
    said = folder.with_suffix(".err").read_text()
    assert summary["steps"] == 3
    assert said.count("training goes on") == said.count("to send the rest") == 1

    with mlflow_server(tmp_path, port) as api:

        def runs():
            named = {"experiment_name": "recsys"}
            found = api.get("/api/2.0/mlflow/experiments/get-by-name", params=named).json()
            query = {"experiment_ids": [found["experiment"]["experiment_id"]]}
            return api.post("/api/2.0/mlflow/runs/search", json=query).json()["runs"]

        def history(key):
            query = {"run_id": run["info"]["run_id"], "metric_key": key, "max_results": 99}
            points = api.get("/api/2.0/mlflow/metrics/get-history", params=query).json()["metrics"]
            return sorted((point["step"], point["value"]) for point in points)

        run_ranks(2, _crash, settings, folder)
        [run] = runs()
        assert (run["info"]["status"], len(history("train/loss"))) == ("FAILED", 7)
        summary, _ = run_ranks(2, _train, settings, folder, "trainer.max_steps=10")
        [run] = runs()
        params, tags = (
            {it["key"]: it["value"] for it in run["data"][k]} for k in ("params", "tags")
        )
        assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", str(folder))
        assert (params["optimizer.lr"], params["trainer.max_steps"]) == ("0.1", "9")
        assert (tags["now.trainer.max_steps"], tags["team"]) == ("10", "shop")
        for part, name in (("train", "loss"), ("valid", "auc")):
            wanted = [(line["step"], line[part][name]) for line in lines_of(folder) if part in line]
            assert history(f"{part}/{name}") == wanted
        assert len(history("train/rows_per_second")) == 10
        assert history("test/auc") == [(summary["best_step"], summary["test"]["auc"])]
        query = {"run_id": run["info"]["run_id"], "path": "report.html"}
        assert api.get("/get-artifact", params=query).text == (folder / "report.html").read_text()


SECRETS = [
    "sqlite:///mlflow.db?password=hush",
    "http://hush@127.0.0.1",
    "http://me:a/hush@127.0.0.1",
    "https://127.0.0.1/?token=hush",
    "https://127.0.0.1/#hush",
    "me:hush@127.0.0.1",
]


@pytest.mark.parametrize("uri", SECRETS)
@pytest.mark.parametrize("more", [[], ["--multirun", "seed=1,2"], ["hydra.run.dir=run"]])
def test_an_address_with_a_secret_is_neither_stored_nor_shown(
    uri, more, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for typed in (uri, f"'{uri}'"):
        assert cli.main(["train", *more, "tracking=mlflow", f"tracking.uri={typed}"]) == 2
        said = "".join(capsys.readouterr())
        assert "MLFLOW_TRACKING_URI" in said and "hush" not in said and not [*tmp_path.iterdir()]


def test_a_stored_address_loses_its_secret_and_the_run_goes_on(tmp_path):
    text = compose(["tracking=mlflow", "tracking.uri=here"]).to_yaml([], Path("run"))
    (tmp_path / "config.yaml").write_text(text.replace("uri: here", f"uri: '{SECRETS[0]}'"))
    assert compose([f"experiment={tmp_path}/config.yaml"]).tracking.uri == "sqlite:///mlflow.db"


def test_a_secret_from_the_environment_is_in_no_warning(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError("me cannot log in with hu@sh (hu%40sh) and /db?key=quiet")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:hu%40sh@127.0.0.1/db?key=quiet")
    monkeypatch.setattr(Tracker, "_send", fail)
    with Tracker(Tracking(), tmp_path, {}, []):
        pass
    said = capsys.readouterr().err
    assert "postgresql://127.0.0.1/db fails" in said and "cannot log in" in said
    assert not any(part in said for part in ("hu@sh", "hu%40sh", "quiet"))


def test_a_folder_is_tracked_in_and_an_unknown_scheme_refused(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(UserError, match=r"MLflow can't use the address htp://127\.0\.0\.1"):
        Tracking(uri="htp://127.0.0.1").address()
    settings = Tracking(uri=(tmp_path / "mlruns").as_uri())
    line = {"step": 1, "valid": {"stars>3/auc": 0.25, "stars<3/auc": 0.75}}
    with pytest.raises(SystemExit), Tracker(settings, tmp_path, {}, [line]):
        sys.exit()
    client = MlflowClient(settings.uri)
    (run,) = client.search_runs([client.get_experiment_by_name("recsys").experiment_id])
    assert sorted(run.data.metrics.values()) == [0.25, 0.75]


def test_names_stay_apart_and_mlflow_takes_them():
    from mlflow.utils.validation import _validate_metric_name

    tasks = ["a>3", "a<3", "a_gt_3", "a_3", "a+", "a*", "a@b", "a_at_b", "..", ".", "", "a/"]
    names = [_name(f"test/{it}/auc") for it in (*tasks, "x" * 300 + "1", "x" * 300 + "2")]
    for name in names:
        _validate_metric_name(name)
    assert len(set(names)) == len(names) and _name("test/recall@20") == "test/recall_at_20"


def test_what_cannot_track_is_refused_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", sys)
    for uri in (None, "localhost:5000"):
        with pytest.raises(UserError, match=r"tracking\.uri.*MLFLOW_TRACKING_URI"):
            Tracking("mlflow", uri).address()
    with pytest.raises(UserError, match="holds a password") as refusal:
        Tracking("mlflow", "http://me:secret@127.0.0.1")
    assert "secret" not in str(refusal.value)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match="pip install mlflow-skinny"):
        Tracking("mlflow", "http://127.0.0.1").address()
