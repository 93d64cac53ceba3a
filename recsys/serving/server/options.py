"""What `recsys serve` was asked for. Its flags hold the defaults and the help."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recsys.errors import require
from recsys.storage import Address, resolve_path

TOKEN_VARIABLE = "RECSYS_SERVE_TOKEN"


def _token() -> bytes:
    # A secret that came from a file ends in a newline, which no header can hold.
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, "")).strip()


CANDIDATES = 200
"""Retrieved for a ranker, by default."""


@dataclass(frozen=True)
class ServerOptions:
    """The checked flags of `recsys serve`."""

    export: Path
    ranker: Path | None
    model_class: type[Any] | None
    ranker_class: type[Any] | None
    candidates: int | None
    blend: dict[str, float] | None
    events: Path | None
    served: Path | None
    host: str
    port: int
    workers: int
    allow_anonymous: bool
    max_body_mb: float
    max_rows: int
    max_top_k: int
    max_waiting: int
    patience_seconds: int
    watch_seconds: float
    max_copy_mb: float
    version: str
    token: bytes = field(default_factory=_token, repr=False)

    def __post_init__(self) -> None:
        counts = ("workers", "max_rows", "max_top_k", "max_waiting")
        for name in (*counts, "max_body_mb", "patience_seconds", "watch_seconds"):
            self._require(name, 0 < getattr(self, name) < math.inf, "must be more than 0.")
        self._require("max_copy_mb", self.max_copy_mb >= 0, "must be 0 or more.")
        self._require("port", 0 <= self.port < 2**16, "must be from 0 to 65535.")
        for name, folder in (("events", self.events), ("served", self.served)):
            is_local = not (folder and isinstance(resolve_path(folder), Address))
            self._require(name, is_local, "must be on a disk, since a store can't append or lock.")
        if self.events and self.served:
            outer, inner = sorted(resolve_path(it).resolve() for it in (self.events, self.served))
            problem = "must lie apart from --events, since training reads a whole folder."
            self._require("served", not inner.is_relative_to(outer), problem)
        for name in ("candidates", "ranker_class", "blend"):
            self._require(name, bool(self.ranker) or getattr(self, name) is None, "needs --ranker.")
        self._require(
            "candidates", self.candidates is None or self.candidates > 0, "must be more than 0."
        )

    @property
    def folders(self) -> dict[str, Path]:
        """Of the roles `model` and, if there is one, `ranker`."""
        return {"model": self.export} | ({"ranker": self.ranker} if self.ranker else {})

    @property
    def max_body_bytes(self) -> int:
        return round(self.max_body_mb * 1e6)

    def _require(self, name: str, ok: bool, problem: str) -> None:
        require(ok, f"--{name.replace('_', '-')}", getattr(self, name), problem)
