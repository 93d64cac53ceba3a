"""Where one preparation's jobs run and leave their files."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from recsys.data.preparation.engines.engine import Engine
from recsys.data.preparation.pieces.files import Facts, PieceWriter, made
from recsys.data.preparation.pieces.shelf import Shelf
from recsys.data.progress import Report

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Workshop:
    engine: Engine
    shelf: Shelf
    report: Report
    scratch: Path | None = None
    """A folder on this machine, for what the engine hands to its workers."""

    @classmethod
    def within(cls, scratch: Path, report: Report = lambda stage, share: None) -> "Workshop":
        """For work too small to share out or to keep."""
        return cls(Engine(), Shelf(scratch / "pieces"), report)

    def each(
        self, stage: str, work: Callable[[Job], Result], jobs: Iterable[Job], count: int
    ) -> Generator[Result, None, None]:
        """In order. `work` is pickled once, however much it holds."""
        engine = self.engine if count > 1 else Engine()
        self.report(stage, 0)
        for done, result in enumerate(engine.map(work, jobs, self.scratch), 1):
            self.report(stage, done / count)
            yield result

    def make(
        self,
        stage: str,
        work: Callable[[Job, PieceWriter], Facts],
        jobs: Iterable[Job],
        files: list[Path],
    ) -> Iterator[Facts]:
        """Each job fills its file, unless an earlier attempt has."""
        return self.each(stage, partial(_make, work), zip(jobs, files, strict=True), len(files))


def _make(work: Callable[[Any, PieceWriter], Facts], job: tuple[Any, Path]) -> Facts:
    return made(job[1], partial(work, job[0]))
