"""The backends that can run a product, and the choice of one and of its configuration."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...runtime.device import Device
from ...runtime.sizes import Size, at_longest
from ..builder import PlanBuilder
from .portable.config import PortableConfig, obstacle_to_portable, portable_configs
from .portable.launch import launch_portable
from .problem import Problem
from .sm90.candidates import hopper_configs
from .sm90.config import HopperConfig
from .sm90.launch import launch_hopper
from .sm90.support import obstacle_to_hopper


class Backend(NamedTuple):
    """A kernel, with the rules for its configurations. A configuration is a `config_type`, and has a `name`."""

    config_type: type
    obstacle: Callable[[Device, Problem], str | None]  # why it cannot run a problem, if it cannot
    candidates: Callable[[Device, Problem], Sequence[Any]]  # the default first, and then others for the tuner to time
    launch: Callable[[PlanBuilder, Problem, Any, str], None]  # adds one configuration's launches, with their reason
    why: str  # what `explain` says where no backend is listed before it


# The fastest first.
BACKENDS = (
    Backend(HopperConfig, obstacle_to_hopper, hopper_configs, launch_hopper, "TMA can read every operand"),
    Backend(PortableConfig, obstacle_to_portable, portable_configs, launch_portable, "it runs everywhere"),
)


class BackendChoice(NamedTuple):
    """The first of `configs` runs."""

    backend: Backend
    configs: Sequence[Any]
    why: str


def is_supported(device: Device, problem: Problem) -> bool:
    return not all(backend.obstacle(device, problem) for backend in BACKENDS)


def _longest(problem: Problem) -> Problem:
    is_symbolic = any(isinstance(size, Size) for size in (*problem.batch, *problem.mnk))
    return at_longest(problem)._replace(serves_many_lengths=is_symbolic)


def choose(device: Device, problem: Problem, config: Any = None) -> BackendChoice:
    """`config` where its backend can run the problem, and otherwise the candidates of the first backend that can."""
    for each in (problem, *(segment for _, segment in problem.segments)):
        if each.store.is_padded and (problem.segments or not is_supported(device, each)):
            raise ValueError(f"no product's store stage takes groups of {each.store.filled} columns")
    obstacles = [backend.obstacle(device, problem) for backend in BACKENDS]
    first, *slower = (backend for backend, obstacle in zip(BACKENDS, obstacles, strict=True) if not obstacle)
    for backend in slower:
        if isinstance(config, backend.config_type):
            return BackendChoice(backend, [config], "it was asked for")
    configs = [config] if isinstance(config, first.config_type) else first.candidates(device, _longest(problem))
    why = "; ".join(map(str, obstacles[: BACKENDS.index(first)])) or first.why
    ranking = f", and the rules rank this first of {len(configs)} configurations" * (len(configs) > 1)
    return BackendChoice(first, configs, why + ranking)
