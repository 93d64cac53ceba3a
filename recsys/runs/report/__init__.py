"""One self-contained HTML page about a run, or comparing several. It needs no torch."""

from recsys.runs.report.page import write_report

__all__ = ["write_report"]
