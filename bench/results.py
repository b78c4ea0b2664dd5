"""A suite's result as it is stored: one JSON file, rewritten after each case."""

import json
import platform
import statistics
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

from bench.suite import Measurement

RESULTS = Path(__file__).parent / "results"


@dataclass
class Entry:
    """One contender's figures in a case of whole models."""

    samples: list[float] = field(default_factory=list)
    """Milliseconds for each step, in each round."""
    repeated_ms: float | None = None
    """For each step, when a round's batches come a second time, and their lengths are no longer new."""
    busy_ms: float | None = None
    """For each step of the median round, the time in which any kernel ran."""
    launches: float | None = None
    peak_gib: float | None = None
    first_step: float | None = None
    """Seconds, from empty caches."""
    job: float | None = None
    """Seconds for all of a fine-tuning job, from empty caches."""
    stalls: list[tuple[int, float]] | None = None
    """The number and the seconds of each step after the first that took over a second, in the job or in a round."""
    at_once: int = 1
    """How many processes at most shared the machine during the first step or the job."""
    sizes: list[float] = field(default_factory=list)
    """The norms of the first result and of its gradients."""
    mean_loss: float | None = None
    """Over the job."""
    errors: list[dict[str, float]] = field(default_factory=list)
    kernels: list[dict[str, Any]] = field(default_factory=list)
    failure: str | None = None
    wrong: str | None = None
    """A wrong contender is timed, to help whoever mends it, but takes part in no ratio."""

    @property
    def ms(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def counts(self) -> bool:
        return bool(self.samples) and not self.failure and not self.wrong


@dataclass
class Row:
    name: str
    measurement: Measurement | None = None
    failure: str | None = None
    group: str = ""
    """A suite's summary takes each group of cases by itself."""
    entries: dict[str, Entry] = field(default_factory=dict)
    """By contender, with ours first."""

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours: above 1 is ahead."""
        measured = self.measurement
        return min(measured.peers.values()) / measured.ours if measured and measured.peers else None


@dataclass
class Result:
    suite: str
    about: str
    unit: str
    environment: dict[str, str]
    case_count: int
    rows: list[Row] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)
    """How the run differed from the suite's own, such as by leaving contenders out."""

    @property
    def complete(self) -> bool:
        passed = sum(row.measurement is not None and not row.failure for row in self.rows)
        return passed == self.case_count and not self.departures

    def save(self, directory: Path) -> Path:
        return save_json(asdict(self), directory, self.suite, self.complete)

    @classmethod
    def load(cls, path: Path) -> "Result":
        stored = json.loads(path.read_text(encoding="utf-8"))
        rows = [_row(**row) for row in stored.pop("rows")]
        return cls(**stored, rows=rows)


def _row(measurement: dict[str, Any] | None, entries: dict[str, Any] | None = None, **rest: Any) -> Row:
    by_contender = {name: Entry(**entry) for name, entry in (entries or {}).items()}
    return Row(measurement=Measurement(**measurement) if measurement else None, entries=by_contender, **rest)


def save_json(content: object, directory: Path, suite: str, complete: bool) -> Path:
    """Only a complete result takes the suite's own file name."""
    partial = directory / f"{suite}.partial.json"
    scratch = partial.with_suffix(".tmp")
    scratch.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    scratch.replace(partial)
    return partial.replace(directory / f"{suite}.json") if complete else partial


def describe_environment(commit: str | None) -> dict[str, str]:
    import torch

    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU",
        "torch": str(torch.__version__),
        "triton": version("triton"),
        "cuda": str(torch.version.cuda),
        "python": platform.python_version(),
        "commit": commit or current_commit(Path(__file__).parent),
        "date": datetime.now(UTC).date().isoformat(),
    }


def triton_in(folder: Path) -> str | None:
    """The version that is installed there."""
    return next((each.version for each in distributions(name="triton", path=[str(folder)])), None)


def current_commit(directory: Path) -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
