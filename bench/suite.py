"""What a suite is made of, and how suites are found."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

OURS = "ours"
BASELINE = "baseline"  # the same calls as ours, on the package of another checkout

CaseT = TypeVar("CaseT")


@dataclass
class Measurement:
    """One case's figures. Times are in the suite's unit."""

    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    beside: dict[str, float] = field(default_factory=dict)
    noise: float | None = None
    errors: list[dict[str, float]] = field(default_factory=list)
    figures: dict[str, float | str] = field(default_factory=dict)
    peak_gib: float | None = None
    """Of our call."""


@dataclass(frozen=True)
class Case(ABC):
    """A case that one process measures. Those of whole models take several: see `bench.steps`."""

    name: str
    group: str = field(default="", kw_only=True)
    """A suite's summary takes each group of cases by itself."""

    @abstractmethod
    def measure(self) -> Measurement: ...

    def warm_ups(self) -> dict[str, Callable[[], None]]:
        """Work that fills the caches on disk, by phase: "compile" times nothing, "tune" is torch.compile's."""
        return {}

    def contender_names(self) -> Collection[str]:
        return [OURS]

    def against(self, names: Collection[str]) -> "Case":
        """The case with no other contenders than ours and these."""
        return self


@dataclass(frozen=True)
class Suite(Generic[CaseT]):
    name: str
    about: str
    cases: Sequence[CaseT]
    unit: str = "µs"
    resident: bool = False
    """Whether a case is measured in the process that warmed it up, for work that no cache on disk would keep."""


def find_suites(package: str) -> dict[str, Suite]:
    """The suites that the package's modules list as `SUITES`."""
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    return {suite.name: suite for name in names for suite in importlib.import_module(f"{package}.{name}").SUITES}
