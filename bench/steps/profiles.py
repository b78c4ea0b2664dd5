"""Where steps spend their time: kernels from torch's profiler, and host functions from Python's."""

import cProfile
import io
import math
import pstats
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.inductor import profiled_events

PRODUCTS, ATTENTION, REST = "products", "attention", "the rest"
LONGEST_NAME = 120
LISTED = 45
_KINDS = [
    (REST, re.compile(r"^triton_(poi|red|per|for)_")),  # Inductor names a kernel after its neighbours too
    (ATTENTION, re.compile(r"flash|fmha|sdpa|attention", re.IGNORECASE)),
    (PRODUCTS, re.compile(r"gemm|gemv|nvjet|xmma|cutlass|convolve|conv2d|fprop|dgrad|wgrad|depthwise", re.IGNORECASE)),
]


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS if pattern.search(name)), REST)


class Launch(NamedTuple):
    name: str
    start_ms: float
    end_ms: float


def launches_of(work: Callable[[], object], on_gpu: bool) -> list[Launch]:
    """The kernels, copies and fills that ran. A CPU has operators in their place."""
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is only one cycle
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        work()
        if on_gpu:
            torch.cuda.synchronize()
    device = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [
        each for each in profiled_events(profiler) if each.device_type() == device and not each.is_user_annotation()
    ]
    origin = min((each.start_ns() for each in events), default=0)
    return [Launch(each.name(), (each.start_ns() - origin) / 1e6, (each.end_ns() - origin) / 1e6) for each in events]


def _own_ms(launches: Iterable[Launch]) -> Iterator[tuple[str, float]]:
    """Each launch's name, and its time without that in which it has started early and waits for the ones before."""
    covered_until = -math.inf
    for launch in sorted(launches, key=lambda launch: launch.start_ms):
        yield launch.name, max(launch.end_ms - max(launch.start_ms, covered_until), 0)
        covered_until = max(covered_until, launch.end_ms)


def busy_ms(launches: Iterable[Launch]) -> float:
    """The time in which any kernel runs."""
    return sum(ms for _, ms in _own_ms(launches))


def kernels_of(launches: Iterable[Launch], steps: int) -> list[dict[str, Any]]:
    """Each kernel's kind, calls and milliseconds in one step, longest first."""
    times: dict[str, list[float]] = {}
    for name, ms in _own_ms(launches):
        times.setdefault(name, []).append(ms)
    kernels = [
        {"name": name[:LONGEST_NAME], "kind": kind_of(name), "calls": len(each) / steps, "ms": sum(each) / steps}
        for name, each in times.items()
    ]
    return sorted(kernels, key=lambda kernel: kernel["ms"], reverse=True)


def kernel_list(kernels: list[dict[str, Any]]) -> str:
    totals = {kind: sum(each["ms"] for each in kernels if each["kind"] == kind) for kind in (PRODUCTS, ATTENTION, REST)}
    kinds = ", ".join(f"{kind} {ms:.2f} ms" for kind, ms in totals.items())
    lines = [f"{sum(each['calls'] for each in kernels):.0f} launches a step: {kinds}", "      ms   calls  kernel"]
    lines += [f"{each['ms']:8.3f} {each['calls']:7.1f}  {each['name']}" for each in kernels[:LISTED]]
    return "\n".join(lines)


def host_functions(work: Callable[[], object]) -> str:
    """cProfile's tables, by own time and by time with callees. Backward passes run on this thread, to be in them."""
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profiler:
        work()
    text = io.StringIO()
    statistics = pstats.Stats(profiler, stream=text)
    for order in (pstats.SortKey.TIME, pstats.SortKey.CUMULATIVE):
        statistics.sort_stats(order).print_stats(LISTED)
    return re.sub(r"/\S*/(site-packages/|(?=triton_tiles/))", "", text.getvalue())
