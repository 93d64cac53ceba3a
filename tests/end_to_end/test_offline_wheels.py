"""Which wheels `make offline-wheels` gathers, from an index that is made up."""

import runpy
import zipfile
from pathlib import Path
from types import SimpleNamespace

from packaging.requirements import Requirement

SCRIPT = Path(__file__).parents[2] / "packaging" / "offline_wheels.py"
offline = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
INDEX = {
    "torchrec": {
        "1.6.1": ["fbgemm-gpu", "torch", "TensorDict[fast]", "old; python_version<'3.12'"]
    },
    "tensordict": {"2.0": ["core<2", "numpy", "json; extra=='fast'", "docs; extra=='docs'"]},
    "fbgemm_gpu_cpu": {"1.6.0": []},
    "core": {"2.0": [], "1.0": []},
    "json": {"1.0": []},
    "arrow": {"21.0": []},
}


def _gathered(folder, requirements, listing):
    def fetch(text):
        asked = Requirement(text)
        name = asked.name.replace("-", "_")
        version = next(asked.specifier.filter(INDEX[name]))
        with zipfile.ZipFile(wheel := folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
            needs = "".join(f"Requires-Dist: {it}\n" for it in INDEX[name][version])
            file.writestr(f"{name}-{version}.dist-info/METADATA", needs)
        return wheel

    have, markers = offline.packages_in(listing), {"python_version": "3.12"}
    wheels = offline.gather(requirements, have, markers, fetch)
    return sorted(wheel.name.removesuffix("-py3-none-any.whl") for wheel in wheels)


def test_it_takes_what_is_missing_or_too_old_and_never_torch(tmp_path):
    wanted = ["core", "torchrec==1.6.1", "fbgemm-gpu-cpu==1.6.0", "arrow>=20", "rich>=13"]
    found = _gathered(tmp_path, wanted, "# A comment\r\nNumPy==2.5\r\narrow==19.0\r\nrich\r\n")
    assert found == [
        *("arrow-21.0", "core-1.0", "fbgemm_gpu_cpu-1.6.0"),
        *("json-1.0", "tensordict-2.0", "torchrec-1.6.1"),
    ]


def test_a_machine_with_fbgemms_cuda_build_gets_no_cpu_build_over_it(tmp_path):
    assert _gathered(tmp_path, ["fbgemm-gpu-cpu==1.6.0"], "fbgemm_gpu==1.6.0") == []


def test_a_newer_torchmetrics_than_torchrec_pins_is_kept(tmp_path):
    assert _gathered(tmp_path, ["torchmetrics==1.0.3"], "torchmetrics==1.9.0") == []


def test_it_asks_for_the_torchrec_and_fbgemm_of_that_torch():
    assert offline.wanted("2.11")[:2] == ["torchrec==1.6.1", "fbgemm-gpu-cpu==1.6.0"]
