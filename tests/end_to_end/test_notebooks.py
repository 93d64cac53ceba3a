import copy
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIAL = Path(__file__).parents[2] / "notebooks" / "tutorial.ipynb"
LOG_TO_SERVER = TUTORIAL.with_name("log_to_server.ipynb")


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def printed(cell):
    return "".join(
        output.get("text", "") for output in cell.outputs if output.get("name") == "stdout"
    )


@pytest.mark.parametrize(("file", "pictures"), [(TUTORIAL, 4), (LOG_TO_SERVER, 0)])
def test_a_notebook_is_stored_with_its_outputs(file, pictures):
    cells = code_cells(nbformat.read(file, 4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]


def test_the_tutorial_runs_and_its_cells_run_again_in_the_same_kernel(tmp_path):
    notebook = nbformat.read(TUTORIAL, 4)
    *in_kernel, launch, choice = code_cells(notebook)
    again = copy.deepcopy(in_kernel)
    for cell in again:
        cell.id += "-again"
    notebook.cells = [*in_kernel, launch, *again, choice]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    first, second = ("".join(map(printed, cells)) for cells in (in_kernel, again))
    assert first == second
    assert "identical: True" in first
    assert "Plan for 2 cpu ranks" in printed(launch)
    assert "summary.json" in printed(launch)
    adagrad, penalised = map(float, re.findall(r"log loss (\S+)", printed(choice)))
    assert penalised < adagrad - 0.02


@pytest.mark.services
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("data_dir")
def test_a_real_log_reaches_a_server_and_the_next_day(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Other tests have the other cores.
    notebook = nbformat.read(LOG_TO_SERVER, 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    said = "".join(map(printed, code_cells(notebook)))
    assert re.search(r"after: .*premiere.*\nexcluded: (?!.*premiere)", said)
    assert "the same score: True" in said and "from Tuesday's model: {'scores': [0." in said
    assert re.search(r"auc .* better", said), "a day's more rows help on the day after"
