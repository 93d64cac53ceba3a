"""What `/metrics` shows. No label's value comes from a request, so their number is bounded."""

import os
from collections.abc import Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, values
from prometheus_client.multiprocess import MultiProcessCollector

_SHARED = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_REASONS = ("token", "body", "rows", "top_k", "waiting", "slow", "overwritten", "disk")


def share_metrics_in(folder: Path) -> None:
    """Keep the metrics of this process and of its children in files that any can add up."""
    folder.mkdir()
    os.environ[_SHARED] = str(folder)
    # The library made this choice when it was imported.
    values.ValueClass = values.get_value_class()


class ServerMetrics:
    """The server's Prometheus counters, gauges and histograms."""

    def __init__(self, shared: bool) -> None:
        self._registry = CollectorRegistry()
        if shared:
            MultiProcessCollector(self._registry)
        own = None if shared else self._registry

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"recsys_{name}_total", help, labels, registry=own)

        self.requests = counter("requests", "Requests answered.", "route", "status")
        self.refusals = counter("refusals", "Requests refused unscored.", "reason")
        self.reloads = counter("reloads", "Replacements of an export.", "role", "outcome")
        self.posted = counter("posted", "Events and items acknowledged.", "kind")
        self.skipped = counter("posted_skipped", "Posted rows that a model can't take.", "role")
        self.served = counter("served", "Rows for the folder of --served.", "outcome")
        self._rows = counter("rows", "Rows scored, or users retrieved for.", "role")
        self._unknown = counter("unknown_ids", "Ids outside a vocabulary.", "role", "feature")
        self.seconds = Histogram(
            "recsys_request_seconds",
            "From a request's headers to its answer.",
            ["route"],
            buckets=_SECONDS,
            registry=own,
        )
        self.stale = Gauge(
            "recsys_export_stale",
            "1 while the folder holds something other than the model in use, which was rejected.",
            ["role"],
            multiprocess_mode="max",
            registry=own,
        )
        for reason in _REASONS:
            self.refusals.labels(reason)
        for kind in ("events", "items"):
            self.posted.labels(kind)
        for outcome in ("kept", "lost"):
            self.served.labels(outcome)

    def expect(self, role: str, features: list[str]) -> None:
        """Show zeros, since Prometheus sees no increase in a series' first value."""
        for outcome in ("switched", "rejected"):
            self.reloads.labels(role, outcome)
        self.skipped.labels(role)
        self.count(role, 0, dict.fromkeys(features, 0))

    def count(self, role: str, rows: int, unknown: Mapping[str, int]) -> None:
        self._rows.labels(role).inc(rows)
        for feature, ids in unknown.items():
            self._unknown.labels(role, feature).inc(ids)

    def render(self) -> bytes:
        return generate_latest(self._registry)
