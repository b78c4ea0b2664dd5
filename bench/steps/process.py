"""What runs in a contender's process: one model, its steps, and the requests that the command makes of them."""

import importlib
import math
import os
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from bench import inductor
from bench.steps import check, contenders, kernels, memory
from bench.steps.cases import CASES, LIGER, OURS, OURS_LOGITS, TRAINING
from bench.steps.contenders import Step
from bench.steps.networks import Workload
from bench.workers import Outcome, release_gpu
from triton_tiles.runtime import precompile

SHARED_COMPILERS = 6  # for each process that warms up beside others
SETTLE_SHARE = 0.3
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_TILES_CACHE")


@dataclass(frozen=True)
class Setup:
    case: str
    """Any case of the process's model."""
    contenders: tuple[str, ...]
    device: str
    tiny: bool
    caches: Path
    locks: Path | None
    """Where processes that warm up side by side keep their locks."""


class Steps:
    """Each public method answers a request. All build what they need, so a replaced process can carry on."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._network = setup, CASES[setup.case].network
        self._on_gpu = setup.device == "cuda"
        self._steps: dict[tuple[str, str, bool], Step] = {}
        self._seconds: dict[tuple[str, str], float] = {}
        self._parking = memory.Parking()

    def start(self) -> None:
        """Import the model's libraries and start CUDA, which are no part of a first step."""
        contenders.build(self._network, "cpu", tiny=True)
        if LIGER in self._setup.contenders:
            importlib.import_module("liger_kernel.transformers.monkey_patch")
        if self._on_gpu:
            torch.ones((), device="cuda").item()
        if self._setup.locks:
            inductor.limit_compilers(SHARED_COMPILERS)
            inductor.take_turns(self._setup.locks)
            precompile.MOST_PROCESSES = SHARED_COMPILERS

    def warm_up(self, case: str, contender: str) -> dict[str, Any]:
        """Returns the seconds to convert or compile and run once, and the sizes of the results."""
        with ExitStack() as stack:
            if self._on_gpu and self._setup.locks:
                memory.wait_for_room(self._setup.locks)
                stack.enter_context(memory.returning_unused_memory())
            model = self._workload().model
            start = self._now()
            result, *gradients = check.results(self._step(case, contender))
            seconds = self._now() - start
            sizes = [result.float().norm().item()]
            sizes += [torch.stack([x.float().norm() for x in gradients]).norm().item()] if gradients else []
            del gradients
            if contender in (OURS, OURS_LOGITS) and check.has_dropout(model):
                check.results(self._step(case, contender, evaluating=True))
        release_gpu(collect=False)
        # Our first call carries on after running out of memory, and then compiles more slowly.
        disturbed = self._on_gpu and torch.cuda.memory_stats()["num_ooms"] > 0
        return {"seconds": None if disturbed else seconds, "sizes": sizes}

    def park(self) -> None:
        self._parking.park(self._workload().model)
        release_gpu(collect=True)

    def restore(self) -> None:
        self._workload()

    def check(self, case: str, names: list[str]) -> dict[str, Any]:
        if self._on_gpu and self._setup.locks:
            memory.wait_for_room(self._setup.locks)
        workload = self._workload()
        evaluating = check.has_dropout(workload.model)
        steps = {name: self._step(case, name, evaluating) for name in names}
        if self._network.quantize:
            workload = contenders.dequantized(self._network, workload, self._setup.tiny)
        verdicts = check.check(CASES[case], workload, steps, evaluating)
        del workload
        release_gpu(collect=True)
        return verdicts

    def peak_gib(self, case: str, contender: str) -> float:
        """Of a step after the first, so the optimizer's state is in it."""
        self._run(case, contender)
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._seconds[case, contender] = self._time(case, contender, 1)
        return torch.cuda.max_memory_allocated() / 2**30 if self._on_gpu else 0.0

    def sample(self, case: str, contender: str, seconds: float) -> float:
        """Milliseconds for each step, by the wall clock, over about this long."""
        if (case, contender) not in self._seconds:
            self.peak_gib(case, contender)
        count = math.ceil(seconds / self._seconds[case, contender])
        self._time(case, contender, math.ceil(SETTLE_SHARE * count))
        return 1e3 * self._time(case, contender, count)

    def kernels(self, case: str, contender: str) -> list[dict[str, Any]]:
        self._run(case, contender)
        return kernels.kernels_of(lambda: self._run(case, contender), self._on_gpu)

    def drop_optimizer(self) -> None:
        """So that its state is not in the peak of inference."""
        vars(self).pop("_optimizer", None)
        release_gpu(collect=True)

    def recover(self) -> None:
        """Drop the gradients of a step that ended early."""
        if "_built" in vars(self):
            self._built.model.zero_grad()

    @cached_property
    def _built(self) -> Workload:
        setup = self._setup
        return contenders.build(self._network, setup.device, setup.tiny, LIGER in setup.contenders)

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self._built.model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, lr=1e-6, fused=True)

    def _workload(self) -> Workload:
        self._parking.restore()
        return self._built

    def _step(self, case: str, contender: str, evaluating: bool = False) -> Step:
        workload, key = self._workload(), (case, contender, evaluating)
        if key not in self._steps:
            self._steps[key] = contenders.step_of(contender, CASES[case], workload, evaluating)
        return self._steps[key]

    def _run(self, case: str, contender: str) -> None:
        self._step(case, contender)()
        if CASES[case].mode == TRAINING:
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _time(self, case: str, contender: str, count: int) -> float:
        start = self._now()
        for _ in range(count):
            self._run(case, contender)
        return (self._now() - start) / count

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def serve(setup: Setup, pipe: Connection) -> None:
    os.setpgrp()
    os.environ |= {name: str(setup.caches / name.lower()) for name in CACHES}
    steps = Steps(setup)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            method, *arguments = pipe.recv()
            try:
                outcome = Outcome(value=getattr(steps, method)(*arguments))
            except Exception as error:
                traceback.print_exc(limit=-8)
                outcome = Outcome(failure=f"{type(error).__name__}: {error}")
            if outcome.failure:
                steps.recover()
                outcome = Outcome(failure=outcome.failure, worker_lost=not release_gpu(collect=True))
            sys.stdout.flush()
            pipe.send(outcome)
