"""What runs in a contender's process: one model, its steps, and the requests that the command makes of them."""

import importlib
import math
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from bench import accuracy, inductor
from bench.steps import batches, check, contenders, profiles
from bench.steps.cases import LIGER, PEERS, TRAINING, UNDER_COMPILE, StepCase
from bench.steps.contenders import Step
from bench.steps.networks import Batch, Network, Workload
from bench.workers import Outcome, release_gpu

CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_TILES_CACHE", "CUDA_CACHE_PATH")
FEWEST_COMPILERS = 6  # for a process that warms up beside others
FREE_SHARE = 0.35  # of the card. With less, processes that share it hold back.
LONGEST_WAIT_SECONDS, STAGGER_SECONDS = 15, 0.2
TRAINING_SECONDS, INFERENCE_SECONDS, SETTLE_SHARE = 0.25, 0.12, 0.3  # of a round on one batch
ROUND_STEPS = 6  # of a round on padded batches
PROFILED_STEPS = 2  # on one batch
STALL_SECONDS = 1.0
LEARNING_RATE, FINE_TUNING_RATE = 1e-6, 1e-4  # the first leaves the weights as good as unchanged

Figures = dict[str, Any]
"""Values for the fields of an `Entry`."""


@dataclass(frozen=True)
class Setup:
    network: Network
    contender: str
    device: str
    tiny: bool
    caches: Path
    locks: Path
    job_steps: int
    rounds: int


class Runner:
    """Each public method answers a request. The model is built when it is needed, so a new process can carry on."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._on_gpu = setup, setup.device == "cuda"
        self._steps: dict[str, Step] = {}
        self._optimizer: torch.optim.Optimizer | None = None
        self._rounds: list[list[Batch]] = []
        self._settling: list[Batch] = []
        self._stalls: list[tuple[int, float]] = []
        self._steps_taken = 0

    def start(self) -> None:
        """Import the model's libraries, start CUDA and build the model, which are no part of a first step."""
        self._workload  # noqa: B018
        importlib.import_module("torch._dynamo")  # which making an optimizer imports
        release_gpu(collect=False)

    def warm_up(self, case: StepCase, at_once: int) -> Figures:
        """Convert or compile, and run the first step; on padded batches, the whole job. `at_once` processes do so."""
        figures = self._job(case, at_once) if case.padding else self._first_step(case, at_once)
        release_gpu(collect=False)
        if self._on_gpu and torch.cuda.memory_stats()["num_ooms"]:  # our first call carries on, but more slowly
            figures |= {"first_step": None, "job": None}
        return figures

    def check(self, case: StepCase) -> Figures:
        self._wait_for_room()
        workload, step = self._workload, self._steps[case.name]
        if check.has_dropout(workload.model):
            step = contenders.step_of(self._setup.contender, case, workload, check.without_dropout(workload.model))
        if case.network.quantize:
            workload = contenders.dequantized(case.network, workload, self._setup.tiny)
        try:
            figures: Figures = {"errors": check.against_fp32(case, workload, step, self._setup.contender)}
        except accuracy.WrongResultError as error:
            figures = {"wrong": str(error)}
        del workload, step
        release_gpu(collect=True)
        return figures

    def settle(self, case: StepCase) -> None:
        """Make the optimizer's state, let the allocator take its memory again, and fix the rounds' steps."""
        if case.padding:
            self._time(case, self._settling)
        else:
            batch = self._workload.batch
            self._optimizer = self._new_optimizer(LEARNING_RATE) if case.mode == TRAINING else None
            self._time(case, [batch])
            seconds = TRAINING_SECONDS if case.has_gradients else INFERENCE_SECONDS
            count = 1 if self._setup.tiny else math.ceil(1e3 * seconds / self._time(case, [batch]))
            self._rounds = [[batch] * count] * self._setup.rounds
            self._settling = [batch] * math.ceil(SETTLE_SHARE * count)
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def sample(self, case: StepCase, round_index: int) -> float:
        """Milliseconds for each step of a round."""
        self._time(case, self._settling[-1:] if case.padding else self._settling)  # the process has been idle
        return self._time(case, self._rounds[round_index])

    def after_rounds(self, case: StepCase, round_index: int) -> Figures:
        figures: Figures = {"peak_gib": torch.cuda.max_memory_allocated() / 2**30 if self._on_gpu else None}
        if case.padding:
            figures["stalls"] = list(self._stalls)
            figures["repeated_ms"] = self._time(case, self._rounds[round_index])
        return figures

    def host_profile(self, case: StepCase) -> str:
        """On padded batches, of one more round of new lengths."""
        steps = self._rounds[-1]
        return f"Host functions in {len(steps)} steps\n" + profiles.host_functions(lambda: self._time(case, steps))

    def start_profiler(self) -> None:
        """Its first use takes seconds, which processes can spend side by side."""
        profiles.launches_of(lambda: torch.ones((), device=self._setup.device), self._on_gpu)

    def kernel_profile(self, case: StepCase, round_index: int) -> Figures:
        steps = self._rounds[round_index] if case.padding else [self._workload.batch] * PROFILED_STEPS
        self.settle(case)
        launches = profiles.launches_of(lambda: self._time(case, steps), self._on_gpu)
        self.rest(case)
        return {
            "busy_ms": profiles.busy_ms(launches) / len(steps),
            "launches": len(launches) / len(steps),
            "kernels": profiles.kernels_of(launches, len(steps)),
        }

    def rest(self, case: StepCase) -> None:
        """Leave the card to others, and keep the optimizer's state out of the next case's peak."""
        if not case.padding:
            self._optimizer = None
        release_gpu(collect=False)

    @cached_property
    def _workload(self) -> Workload:
        setup = self._setup
        return contenders.build(setup.network, setup.device, setup.tiny, liger=setup.contender == LIGER)

    def _prepare(self, case: StepCase, workload: Workload, model: nn.Module, at_once: int) -> Step:
        if at_once > 1:
            self._share_cores(at_once)
        self._steps[case.name] = contenders.step_of(self._setup.contender, case, workload, model)
        return self._steps[case.name]

    def _first_step(self, case: StepCase, at_once: int) -> Figures:
        model = contenders.twin(self._workload.model)
        self._wait_for_room()
        start = self._now()
        step = self._prepare(case, self._workload, model, at_once)
        result = step(self._workload.batch)
        figures = {"first_step": self._now() - start, "sizes": _sizes(result, step)}
        model.zero_grad()
        return figures

    def _job(self, case: StepCase, at_once: int) -> Figures:
        if self._setup.contender in PEERS:  # cuDNN would plan its attention anew for every length
            torch.backends.cuda.enable_cudnn_sdp(False)
        job, self._rounds = self._padded_batches(case)
        by_length = sorted(job, key=lambda batch: batch.inputs.shape[1])
        self._settling = [by_length[-1], by_length[0]]
        first, *rest = job
        workload, model = self._workload._replace(batch=first), contenders.twin(self._workload.model)
        optimizer = self._optimizer = self._new_optimizer(FINE_TUNING_RATE)

        start = self._now()
        step = self._prepare(case, workload, model, at_once)
        losses = [step(first)]
        paused = self._now()
        sizes = _sizes(losses[0], step)
        start += self._now() - paused
        optimizer.step()
        optimizer.zero_grad()
        first_step = self._now() - start
        self._steps_taken = 1
        for batch in rest:
            losses += self._run(case, [batch])
            if at_once > 1 and not self._has_room():
                torch.cuda.empty_cache()  # changing lengths make the allocator keep far more than a step needs
        seconds = self._now() - start
        mean_loss = torch.stack(losses).float().mean().item()
        return {
            "first_step": first_step,
            "job": seconds,
            "stalls": list(self._stalls),
            "sizes": sizes,
            "mean_loss": mean_loss,
        }

    def _padded_batches(self, case: StepCase) -> tuple[list[Batch], list[list[Batch]]]:
        """The job's, and each round's. The last round is for the host's profile."""
        assert case.padding
        setup, model = self._setup, self._workload.model
        padding = replace(case.padding, sequences=2, median=12) if setup.tiny else case.padding
        lengths = batches.schedule(padding, setup.job_steps, setup.rounds + 1, 1 if setup.tiny else ROUND_STEPS)
        vocabulary: int = model.config.vocab_size  # type: ignore[assignment, union-attr]
        generator = torch.Generator().manual_seed(0)
        job, *rounds = (
            [batches.batch_of(each, vocabulary, padding.masked, setup.device, generator) for each in part]
            for part in (lengths.job, *lengths.rounds)
        )
        return job, rounds

    def _new_optimizer(self, rate: float) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self._workload.model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, lr=rate, fused=True)

    def _run(self, case: StepCase, steps: Sequence[Batch]) -> list[Tensor]:
        """Returns the losses. No step waits for the GPU unless the model does, so a stall is the host's."""
        step, losses, times = self._steps[case.name], [], [time.perf_counter()]
        for batch in steps:
            if case.has_gradients:
                losses.append(step(batch))
            else:
                step(batch)
            if self._optimizer:
                self._optimizer.step()
                self._optimizer.zero_grad()
            elif case.has_gradients:
                step.model.zero_grad()
            times.append(time.perf_counter())
        for start, end in pairwise(times):
            self._steps_taken += 1
            if end - start > STALL_SECONDS:
                self._stalls.append((self._steps_taken, end - start))
        return losses

    def _time(self, case: StepCase, steps: Sequence[Batch]) -> float:
        """Milliseconds for each step, by the wall clock."""
        start = self._now()
        self._run(case, steps)
        return 1e3 * (self._now() - start) / len(steps)

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _share_cores(self, at_once: int) -> None:
        from triton_tiles.runtime import precompile

        compilers = max(FEWEST_COMPILERS, 2 * len(os.sched_getaffinity(0)) // at_once)
        precompile.MOST_PROCESSES = compilers
        if self._setup.contender in UNDER_COMPILE:
            inductor.limit_compilers(compilers)
            inductor.take_turns(self._setup.locks)

    def _has_room(self) -> bool:
        free, total = torch.cuda.mem_get_info() if self._on_gpu else (1, 1)
        return free >= FREE_SHARE * total

    def _wait_for_room(self) -> None:
        """The card would not hold all processes' steps at once."""
        with FileLock(self._setup.locks / "memory"):
            deadline = time.monotonic() + LONGEST_WAIT_SECONDS
            while not self._has_room() and time.monotonic() < deadline:
                time.sleep(STAGGER_SECONDS)
            time.sleep(STAGGER_SECONDS)  # for the step before to take its memory


def _sizes(result: Tensor, step: Step) -> list[float]:
    """The norms of a step's result and of its gradients."""
    parts = [[result], check.gradients_of(step.model)]
    return [torch.stack([x.float().norm() for x in part]).norm().item() for part in parts if part]


def answer(runner: Runner, method: str, *arguments: Any) -> Outcome:
    """A failure ends the process, whose model may be left in any state."""
    try:
        return Outcome(value=getattr(runner, method)(*arguments))
    except Exception as error:
        traceback.print_exc(limit=-8)
        return Outcome(failure=f"{type(error).__name__}: {error}", worker_lost=True)


def serve(setup: Setup, pipe: Connection) -> None:
    os.setpgrp()
    os.environ |= {name: str(setup.caches / name.lower()) for name in CACHES}
    runner = Runner(setup)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            outcome = answer(runner, *pipe.recv())
            sys.stdout.flush()
            pipe.send(outcome)
