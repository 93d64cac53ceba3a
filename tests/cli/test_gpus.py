"""`doctor` on machines whose GPUs and driver are made up."""

import os
from types import SimpleNamespace

import pytest
import torch

from recsys.cli import doctor, installation
from recsys.errors import UserError
from tests.pretend_cuda.launching import run_on_pretend_gpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def examine(*architectures, driver="580.65.06", cuda="13.0", fbgemm="1.8.0"):
        """The line about devices. With no architecture, torch can't use the GPU."""
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{driver}'\necho '{driver}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        found = [
            SimpleNamespace(name=f"GPU {i}", major=sm // 10, minor=sm % 10, total_memory=80e9)
            for i, sm in enumerate(architectures)
        ]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(found))
        monkeypatch.setattr(torch.cuda, "device_count", found.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        versions = installation.pinned() | {"fbgemm-gpu": fbgemm}
        monkeypatch.setattr(installation, "installed", versions.get)
        for check in ("_kernels", "_collective"):
            monkeypatch.setattr(doctor, check, str)
        report, healthy = doctor.examine()
        (line,) = (line for line in report.splitlines() if "devices" in line)
        assert healthy == line.startswith("ok")
        return line

    return examine


def test_what_is_known_of_the_wheel_is_of_the_pinned_one():
    assert installation.pinned()["fbgemm-gpu"] == "1.8.0", "read the new wheel for cli/gpus.py"


@pytest.mark.parametrize("sm", [80, 86, 89, 90, 100])
def test_a_gpu_that_the_wheel_has_code_for_passes(machine, sm):
    line = machine(sm)
    assert line.startswith("ok") and line.endswith(f"GPU 0 (sm_{sm}, 80 GB), driver 580.65.06")


@pytest.mark.parametrize("sm", [70, 75, 103, 120])
def test_any_gpu_that_it_has_no_code_for_fails(machine, sm):
    assert machine(80, sm).startswith(f"FAILED  devices     GPU 1 is sm_{sm}, and FBGEMM's wheel")


@pytest.mark.parametrize(("architectures", "cuda"), [((), "13.0"), ((90,), "12.8")])
def test_an_old_driver_is_named_and_no_reinstall_is_advised(machine, architectures, cuda):
    line = machine(*architectures, driver="570.124.06", cuda=cuda)
    for message in (line, installation.explain(OSError("no"))):
        assert "driver is 570.124.06" in message and "580 or newer" in message
        assert "pip" not in message
    assert line.startswith("FAILED")


def test_an_old_driver_that_does_run_the_wheels_cuda_passes(machine):
    assert machine(90, driver="535.230.02").startswith("ok")


def test_what_is_not_known_is_said_to_be_so(machine):
    assert machine(90, driver="[N/A]", cuda="12.8").endswith("driver unknown")
    other = machine(70, driver="535.1", cuda="12.6", fbgemm="1.8.0+cu126")
    assert other.startswith("ok") and "not checked against this build" in other


def _collectives():
    healthy = doctor._collective()
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(UserError, match=r"absent0.*Set GLOO_SOCKET_IFNAME"):
        doctor._collective()
    return healthy


@pytest.mark.simulated
def test_between_gpus_the_hosts_network_is_tried_too():
    wanted = "all-to-all over 2 ranks (nccl), and all-reduce between their hosts (gloo)"
    assert run_on_pretend_gpus(2, _collectives) == [wanted] * 2
