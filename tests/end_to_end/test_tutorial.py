import copy
from pathlib import Path

import nbformat
from nbclient import NotebookClient

TUTORIAL = Path(__file__).parents[2] / "notebooks" / "tutorial.ipynb"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def printed(cell):
    return "".join(
        output.get("text", "") for output in cell.outputs if output.get("name") == "stdout"
    )


def test_the_tutorial_is_stored_with_its_outputs():
    cells = code_cells(nbformat.read(TUTORIAL, 4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]


def test_the_tutorial_runs_and_its_cells_run_again_in_the_same_kernel(tmp_path):
    notebook = nbformat.read(TUTORIAL, 4)
    *in_kernel, launch = code_cells(notebook)
    again = copy.deepcopy(in_kernel)
    for cell in again:
        cell.id += "-again"
    notebook.cells = [*in_kernel, launch, *again]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    first, second = ("".join(map(printed, cells)) for cells in (in_kernel, again))
    assert first == second
    assert "identical: True" in first
    assert "Plan for 2 cpu ranks" in printed(launch)
    assert "summary.json" in printed(launch)
