"""`doctor` on machines whose packages, GPUs and driver are made up."""

import os
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from recsys import versions
from recsys.cli import doctor, installation
from recsys.errors import UserError
from tests.support.jobs import commands
from tests.support.pretend_cuda.launching import run_on_pretend_gpus

CPU_SET = {
    "torch": "2.13.0+cpu",
    "torchrec": "1.8.0",
    "fbgemm-gpu": "1.8.0+cpu",
    "fbgemm-gpu-cpu": "1.8.0",
}
PLAIN_SET = {"torch": "2.13.0", "torchrec": "1.8.0", "fbgemm-gpu": "1.8.0"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def examine(packages, gpus=None, cuda="13.0", obstacle="", processor="x86_64"):
        """The lines by check, and the command. With no `gpus` there is no driver either."""
        if gpus is not None:
            program = tmp_path / "nvidia-smi"
            program.write_text("#!/bin/sh\necho 570.124.06\n")
            program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        found = [
            SimpleNamespace(name=f"GPU {i}", major=sm // 10, minor=sm % 10, total_memory=80e9)
            for i, sm in enumerate(gpus or ())
        ]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(found))
        monkeypatch.setattr(torch.cuda, "device_count", found.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(installation.platform, "machine", lambda: processor)
        for module in (versions, installation):
            monkeypatch.setattr(module, "installed", packages.get)
        monkeypatch.setattr(doctor, "_fbgemm_obstacle", lambda: obstacle)
        for check in ("_kernels", "_collective"):
            monkeypatch.setattr(doctor, check, str)
        report, healthy = doctor.examine()
        assert healthy == ("FAILED" not in report)
        checks, _, command = report.partition("\n\nTo install a matching set, run:\n\n")
        return {line.split()[1]: line for line in checks.splitlines()}, command

    return examine


def test_the_ranges_in_pyproject_are_those_of_the_sets():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["triton"]]
    allowed = {it.name: it.specifier for it in map(Requirement, listed)}
    for name in ("torch", "torchrec", "fbgemm", "triton"):
        known = [getattr(it, name) for it in versions.SETS.values()]
        specifier = allowed["fbgemm-gpu" if name == "fbgemm" else name]
        assert all(version in specifier for version in known)
        first, last = Version(known[0]), Version(known[-1])
        assert f"{first.major}.{first.minor - 1}.9" not in specifier
        assert f"{last.major}.{last.minor + 1}" not in specifier


@pytest.mark.parametrize("known", versions.SETS.values(), ids=versions.SETS)
def test_each_set_passes_with_nothing_to_install(machine, known):
    packages = {"torch": known.torch, "torchrec": known.torchrec, "fbgemm-gpu": known.fbgemm}
    lines, command = machine(packages, [75, 90])
    assert all(line.startswith("ok") for line in lines.values()) and not command
    assert lines["devices"].endswith(
        "GPU 0 (sm_75, 80 GB), GPU 1 (sm_90, 80 GB), driver 570.124.06"
    )


@pytest.mark.parametrize(
    ("torch_version", "gpus", "installs"),
    [
        ("2.11.0+cu130", [90], "torch==2.11.0 torchrec==1.6.1 fbgemm-gpu==1.6.0"),
        ("2.12.0", None, "torch==2.12.0 torchrec==1.7.0 fbgemm-gpu-cpu==1.7.0 "),
        ("2.14.0a0+nv", [90], "torch==2.14.0a0 torchrec==1.9.2 fbgemm-gpu==1.9.0"),
    ],
)
def test_a_supported_torch_is_kept_and_gets_its_own_set(machine, torch_version, gpus, installs):
    lines, command = machine(PLAIN_SET | {"torch": torch_version}, gpus)
    assert lines["torch"].startswith("ok") and lines["torchrec"].startswith("FAILED")
    assert f"torchrec is 1.8.0, and torch {torch_version[:4]} goes with" in lines["torchrec"]
    remove, install = command.split(" && ")
    assert remove.endswith("uninstall -y fbgemm-gpu fbgemm-gpu-cpu") and installs in install


def test_another_torch_gets_the_default_set(machine):
    lines, command = machine(PLAIN_SET | {"torch": "2.10.0"})
    assert "supports 2.11, 2.12, 2.13, 2.14" in lines["torch"] and "torch==2.13.0" in command


@pytest.mark.parametrize(
    ("packages", "options", "installs"),
    [
        (PLAIN_SET, {}, "fbgemm-gpu-cpu==1.8.0"),
        (CPU_SET | {"torch": "2.13.0"}, {"gpus": [90]}, "fbgemm-gpu==1.8.0"),
        (PLAIN_SET, {"gpus": [75]}, None),
        (CPU_SET | {"torch": "2.13.0"}, {"gpus": [90], "processor": "aarch64"}, None),
    ],
)
def test_going_without_fbgemm_is_a_note_with_a_command_if_one_helps(
    machine, packages, options, installs
):
    lines, command = machine(packages, obstacle="it has no kernels", **options)
    assert lines.pop("library").startswith("note    library     it has no kernels. Only backend=")
    assert all(line.startswith("ok") for line in lines.values())
    assert installs in command if installs else not command


def test_a_gpu_that_torch_cannot_use_is_explained(machine):
    lines, command = machine(PLAIN_SET, [])
    assert "built for CUDA 13.0, and sees no GPU with driver 570.124.06" in lines["devices"]
    assert lines["devices"].startswith("FAILED") and not command
    lines, command = machine(CPU_SET, [], cuda=None)
    assert "torch is the CPU build" in lines["devices"]
    assert command.split(" && ")[0].endswith(" torch")


@pytest.mark.parametrize(("ranks", "collective"), [(1, "all-reduce"), (2, "over 2 ranks")])
def test_doctor_passes_here(ranks, collective):
    [(status, out, _)] = commands(ranks, ["doctor"])[0]
    assert status == 0, out
    assert collective in out


@pytest.mark.simulated
def test_on_a_shared_gpu_with_no_cuda_build_of_fbgemm_it_tries_triton_and_passes():
    report, healthy = run_on_pretend_gpus(2, doctor.examine, bare=True)[0]
    assert healthy and "as does Triton" in report and "over 2 ranks (gloo)" in report
    assert "note    library     this build of FBGEMM has no CUDA kernels" in report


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
