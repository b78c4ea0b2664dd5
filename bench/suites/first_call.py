"""The wait for a new epilogue's first result. Run as a module, this file is the fresh process."""

import json
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_tiles as tt
from bench.fresh import in_fresh_process
from bench.operands import as_epilogue, normal, weight
from bench.race import Race
from bench.suite import Case, Measurement, Suite
from bench.timing import Inputs

SIZE = 4096


def novel(acc: Tensor, residual: Tensor) -> Tensor:
    return F.gelu(acc) * torch.sigmoid(residual) + residual


def time_first_call(device: str, size: int, backward: bool, tuned: bool = False) -> dict[str, float]:
    def inputs(device: str) -> Inputs:
        matrices = [normal(device, size, size) for _ in range(2 + backward)]
        return matrices[0], weight(device, size, size), *matrices[1:]

    race = Race(
        "first call",
        inputs=inputs,
        ours=lambda x, w, residual: linear(x, w, epilogue=as_epilogue(novel), args=(residual,)),
        reference=lambda x, w, residual: novel(F.linear(x, w), residual),
        peers={},
        output_gradients=int(backward),
    )
    operands = inputs(device)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    linear = tt.linear  # the package imports its ops on first use
    imported = time.perf_counter()
    with tt.autotune() if tuned else nullcontext():
        race.run(race.ours, *operands)
    synchronize()
    called = time.perf_counter()
    race.check(device)
    return {"import": imported - start, "call": called - imported}


@dataclass(frozen=True)
class FirstCall(Case):
    backward: bool = False
    tuned: bool = False
    device: str = "cuda"
    size: int = SIZE

    def measure(self) -> Measurement:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = self._fresh_process(cache), self._fresh_process(cache)
        figures: dict[str, float | str] = {
            "second process, s": warm["call"],
            "import, s": warm["import"],
            "kernels compiled": cold["kernels"],
            "compiled again": warm["kernels"] - cold["kernels"],
        }
        return Measurement(cold["call"], figures=figures)

    def _fresh_process(self, cache: str) -> dict[str, float]:
        figures = in_fresh_process(__name__, [self.device, self.size, self.backward, self.tuned], cache)
        return figures | {"kernels": len(list(Path(cache).rglob("*.ttgir")))}


SUITES = [
    Suite(
        "first-call",
        f"A new epilogue's first call at {SIZE}³, tracing and compiling included, in a fresh process with an empty "
        "Triton cache, and then in a second process with the cache that the first left. Importing the ops is timed "
        "apart.",
        [
            FirstCall("forward"),
            FirstCall("forward and backward", backward=True),
            FirstCall("forward, in tt.autotune()", tuned=True),
        ],
        unit="s",
    )
]

if __name__ == "__main__":
    print(json.dumps(time_first_call(*json.loads(sys.argv[1]))))
