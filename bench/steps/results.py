"""The suite's result as it is stored: one JSON file, rewritten as figures come."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.results import save_json
from bench.steps.cases import entries_of

SUITE = "steps"


@dataclass
class Entry:
    """One contender's figures in one case."""

    samples: list[float] = field(default_factory=list)
    """Milliseconds for each step, in each round."""
    peak_gib: float | None = None
    first_step: float | None = None
    """Seconds, with empty caches."""
    sizes: list[float] = field(default_factory=list)
    """The norms of the first result and of its gradients."""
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
class StepsResult:
    environment: dict[str, str]
    jobs: int
    """How many processes took their first steps at once."""
    tiny: bool
    cases: dict[str, dict[str, Entry]]
    part: str | None = None
    """One of `PARTS`, which is stored in a file of its own."""

    @property
    def name(self) -> str:
        return f"{SUITE}-{self.part}" if self.part else SUITE

    @property
    def complete(self) -> bool:
        wanted = entries_of(self.part).items()
        entries = [self.cases.get(case, {}).get(name) for case, names in wanted for name in names]
        return not self.tiny and all(entry and entry.counts for entry in entries)

    def save(self, directory: Path) -> Path:
        return save_json(asdict(self), directory, self.name, self.complete)

    @classmethod
    def load(cls, path: Path) -> "StepsResult":
        stored = json.loads(path.read_text(encoding="utf-8"))
        cases = {
            case: {name: Entry(**entry) for name, entry in entries.items()}
            for case, entries in stored.pop("cases").items()
        }
        return cls(**stored, cases=cases)
