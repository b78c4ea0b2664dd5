"""A suite's result as it is stored: one JSON file, rewritten after each case."""

import json
import platform
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from bench.suite import Measurement

RESULTS = Path(__file__).parent / "results"


@dataclass
class Row:
    name: str
    measurement: Measurement | None = None
    failure: str | None = None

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

    @property
    def complete(self) -> bool:
        return sum(row.measurement is not None for row in self.rows) == self.case_count

    def save(self, directory: Path) -> Path:
        return save_json(asdict(self), directory, self.suite, self.complete)

    @classmethod
    def load(cls, path: Path) -> "Result":
        stored = json.loads(path.read_text(encoding="utf-8"))
        rows = [
            Row(row["name"], row["measurement"] and Measurement(**row["measurement"]), row["failure"])
            for row in stored.pop("rows")
        ]
        return cls(**stored, rows=rows)


def save_json(content: object, directory: Path, suite: str, complete: bool) -> Path:
    """Only a result in which every case passed takes the suite's own file name."""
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


def current_commit(directory: Path) -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
