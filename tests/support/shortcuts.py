"""Work that hundreds of tests would repeat, and that none of them checks."""

import functools
import os

from torch.onnx._internal._lazy_import import onnxscript_apis

from recsys.runs.report.charts import Chart


def take():
    # Every export would parse the source of 500 operators again, which is a third of its time.
    onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)
    draw = Chart.svg

    def svg(chart, *arguments):
        """Every run draws ten charts. Only tests with `report` in their name or path need them."""
        is_read = "report" in os.environ.get("PYTEST_CURRENT_TEST", "report")
        return draw(chart, *arguments) if is_read else chart.title

    Chart.svg = svg
