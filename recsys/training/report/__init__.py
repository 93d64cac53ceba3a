"""One self-contained HTML page about a run, or comparing several. It needs no torch."""

from recsys.training.report.page import write_report

__all__ = ["write_report"]
