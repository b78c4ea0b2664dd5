"""A step's kernels, from torch's profiler."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

PRODUCTS, ATTENTION, REST = "products", "attention", "the rest"
STEPS = 2
_KINDS = [
    (REST, re.compile(r"^triton_(poi|red|per|for)_")),  # Inductor names a kernel after its neighbours too
    (ATTENTION, re.compile(r"flash|fmha|sdpa|attention", re.IGNORECASE)),
    (PRODUCTS, re.compile(r"gemm|gemv|nvjet|xmma|cutlass|convolve|conv2d|fprop|dgrad|wgrad|depthwise", re.IGNORECASE)),
]


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS if pattern.search(name)), REST)


def kernels_of(step: Callable[[], object], on_gpu: bool) -> list[dict[str, Any]]:
    """Each kernel's kind, calls and milliseconds in one step, longest first. A CPU has operators in their place."""
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        for _ in range(STEPS):
            step()
        if on_gpu:
            torch.cuda.synchronize()
    times: dict[str, list[float]] = {}
    for event in profiler.events():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation:
            microseconds = event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
            times.setdefault(event.name, []).append(microseconds)
    kernels = [
        {"name": name, "kind": kind_of(name), "calls": len(each) / STEPS, "ms": sum(each) / STEPS / 1e3}
        for name, each in times.items()
    ]
    return sorted(kernels, key=lambda kernel: kernel["ms"], reverse=True)
