"""One process of a run: ours on one model in one format, or the peers on one model, batch and prompt."""

import contextlib
import functools
import os
import statistics
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import triton_tiles as tt
from bench import accuracy, inductor
from bench.generation.cases import BF16, GenerationCase, OverlappingWeights, overlapping_static_cache
from bench.steps import profiles
from bench.steps.cases import COMPILED, EAGER
from bench.steps.contenders import twin
from bench.suite import Measurement
from bench.workers import Outcome
from triton_tiles.ops.common.replay import preparing_all_lengths

LONG_PROMPT_TOKENS, LONG_PROMPT_MS = 100_000, 2500
NEW_LENGTHS = (2, 13, 77, 333, 1000)
PEERS_TOKENS, PEERS_FIRST_STEADY_STEP = 12, 3
_SHORT_PROMPT, _CHECKED_TOKENS, _PROFILED_STEPS = 200, 3, 8
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Setup:
    """`caches` is an empty folder for compiled kernels, and `compilers` the peer's share of the cores."""

    kind: "type[Ours | Peers]"
    cases: tuple[GenerationCase, ...]
    device: str
    tiny: bool
    caches: Path
    compilers: int = 1


def serve(setup: Setup, pipe: Connection) -> None:
    """A job is the name of a method, and its arguments."""
    os.setpgrp()
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=setup.caches)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=setup.caches)
    contender = functools.cache(lambda: setup.kind(setup))
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            method, *arguments = pipe.recv()
            try:
                outcome = Outcome(value=getattr(contender(), method)(*arguments))
            except Exception as error:
                traceback.print_exc()
                outcome = Outcome(failure=f"{type(error).__name__}: {error}")
            pipe.send(outcome)


class Stopwatch:
    """Notes when the device reaches each mark, without waiting for it. As a logits processor, it marks each token."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._marks = device.type == "cuda", list[Any]()
        self.mark()

    def mark(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else 1e3 * time.perf_counter())
        if self._on_gpu:
            self._marks[-1].record()

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        self.mark()
        return scores

    def laps(self) -> list[float]:
        """Milliseconds from each mark to the next."""
        if not self._on_gpu:
            return [end - start for start, end in pairwise(self._marks)]
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(self._marks)]


def _is_long(case: GenerationCase) -> bool:
    return case.batch * case.prompt > LONG_PROMPT_TOKENS


def _better_of_two(case: GenerationCase, measure: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    """The milliseconds of a call's prompt, and of all its steps.

    A long and slow prompt hides a cold start, so it runs once. A short one that is slow has had a cold start.
    """
    first = measure()
    return first if _is_long(case) and first[0] > LONG_PROMPT_MS else min(first, measure(), key=sum)


def _seconds(call: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    call().cpu()
    return time.perf_counter() - start


class Ours:
    def __init__(self, setup: Setup) -> None:
        self._cases, first = setup.cases, setup.cases[0]
        self._weights = OverlappingWeights(first.model, setup.device, setup.tiny)
        self._model = self._weights.model
        self._reference = twin(self._model) if first.format == BF16 else self._model
        tt.nn.convert(self._model, quantize=None if first.format == BF16 else first.format)
        self._compiles: dict[int, int] = {}  # by the batch size, at lengths after its first
        self._checked: set[int] = set()

    def warm_up(self) -> float:
        """Returns the seconds of the first call."""
        short = {x.batch: replace(x, prompt=min(x.prompt, _SHORT_PROMPT)) for x in self._cases}
        seconds = []
        for batch, case in short.items():
            seconds.append(_seconds(functools.partial(case.generate, self._model)))
            before = _compiled_kernels()
            for length in NEW_LENGTHS if batch == min(short) else NEW_LENGTHS[:3]:
                replace(case, prompt=length, new_tokens=2).generate(self._model)
            self._compiles[batch] = _compiled_kernels() - before
        for count in (_CHECKED_TOKENS, case.new_tokens):  # the checks' kernels, while others compile too
            self._expected_logits(torch.zeros(1, case.prompt + count, device=self._model.device).long(), count)
        torch.cuda.empty_cache()
        return seconds[0]

    def measure(self, case: GenerationCase) -> Measurement:
        self._weights.separate()
        if case.batch not in self._checked:  # which also captures the step anew
            self._check_logits(replace(case, prompt=min(case.prompt, _SHORT_PROMPT), new_tokens=_CHECKED_TOKENS))
            self._checked.add(case.batch)
        before = _compiled_kernels()
        prompt, steps = _better_of_two(case, functools.partial(self._whole_call, case))
        step = steps / (case.new_tokens - 1)
        figures: dict[str, float | str] = {"prompt, ms": prompt, "step, ms": step}
        if self._model.device.type == "cuda":
            card = torch.cuda.get_device_properties()
            bytes_per_ms = 2 * card.memory_clock_rate * card.memory_bus_width / 8
            figures["share of bandwidth"] = f"{case.bytes_of_a_step(self._model) / step / bytes_per_ms:.0%}"
        figures["compiles at new lengths"] = self._compiles[case.batch] + _compiled_kernels() - before
        self._check_tokens(case, self._latest)
        return Measurement((prompt + steps) / case.new_tokens, figures=figures)

    def _whole_call(self, case: GenerationCase) -> tuple[float, float]:
        """The prompt's end is marked where its cache is taken over, since a hook would rule replaying out."""
        from triton_tiles.integrations.generation import loop

        def marked(*arguments: Any) -> Any:
            stopwatch.mark()
            return storage(*arguments)

        storage, stopwatch = loop.CacheStorage, Stopwatch(self._model.device)
        with mock.patch.object(loop, "CacheStorage", marked):
            self._latest = case.generate(self._model)
        stopwatch.mark()
        prompt, steps = stopwatch.laps()
        return prompt, steps

    def _expected_logits(self, sequences: Tensor, count: int) -> Tensor:
        """Those that gave the first sequence's last tokens, from one pass of the reference over all of it."""
        with torch.no_grad(), sdpa_kernel(_WITHOUT_CUDNN), preparing_all_lengths():
            return self._reference(sequences[:1, :-1], use_cache=False, logits_to_keep=count).logits[0].float()

    def _check_logits(self, case: GenerationCase) -> None:
        output = case.generate(self._model, return_dict_in_generate=True, output_logits=True)
        if (outcome := self._model._generation.latest) != "replayed":
            raise accuracy.WrongResultError(f"generate was {outcome}")
        expected = self._expected_logits(output.sequences, case.new_tokens)
        error = (torch.stack(output.logits)[:, 0] - expected).norm() / expected.norm()
        if not error <= 2 * accuracy.PEER_LIMIT:  # both round in bf16, through all the layers
            raise accuracy.WrongResultError(f"the logits are off by {error:.2g} of their norm")

    def _check_tokens(self, case: GenerationCase, sequences: Tensor) -> None:
        """Rounding may decide a near tie. A token at random would be four deviations below the best."""
        expected = self._expected_logits(sequences, case.new_tokens)
        chosen = expected.gather(1, sequences[0, -case.new_tokens :, None])[:, 0]
        if not (shortfall := ((expected.amax(1) - chosen) / expected.std(1)).mean()) <= 0.25:
            raise accuracy.WrongResultError(f"the tokens' logits are {shortfall:.2g} deviations below the best")

    def profile(self, case: GenerationCase) -> str:
        """A kernel that starts early is charged from the end of the one before, and so is the gap in front of it."""
        call = functools.partial(case.generate, self._model, max_new_tokens=4 * _PROFILED_STEPS)
        launches = sorted(profiles.launches_of(call, on_gpu=True), key=lambda launch: launch.end_ms)
        choices = [index for index, launch in enumerate(launches) if launch.name.startswith("finish_amax")]
        times, calls = Counter[str](), Counter[str]()
        for before, launch in pairwise(launches[choices[-1 - _PROFILED_STEPS] : choices[-1] + 1]):
            times[launch.name] += 1e3 * (launch.end_ms - before.end_ms) / _PROFILED_STEPS  # type: ignore[assignment]
            calls[launch.name] += 1
        lines = [f"{us:8.1f} {calls[name] / _PROFILED_STEPS:7.1f}  {name[:110]}" for name, us in times.most_common(24)]
        total = f"{times.total():8.1f} {calls.total() / _PROFILED_STEPS:7.1f}  all"
        host = profiles.host_functions(functools.partial(case.generate, self._model, max_new_tokens=2))
        return "\n".join([f"{case.name}: a step", "      µs   calls  kernel", total, *lines, "The prompt:", host])


def _compiled_kernels() -> int:
    """Those that child processes compiled are in the cache too."""
    return len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")))


class Peers:
    """A peer makes only a call's first tokens. All its steps count at the pace of their steady ones, the median's.

    That favours it: a dynamic cache's steps slow down, and the static cache's first steps may record a graph.
    """

    def __init__(self, setup: Setup) -> None:
        (self._case,) = setup.cases
        self._weights = OverlappingWeights(self._case.model, setup.device, setup.tiny)
        self._model = self._weights.model
        self._static = {
            "cache_implementation": "static",
            "max_cache_len": self._case.prompt + self._case.new_tokens - 1,
        }
        inductor.limit_compilers(setup.compilers)

    def warm_up(self) -> float:
        """Returns the seconds of the compiled peer's first call, or 0. Its step does not depend on the prompt."""
        if COMPILED not in self._case.peers:
            return 0
        short = replace(self._case, prompt=8, new_tokens=4)
        with overlapping_static_cache():
            seconds = _seconds(functools.partial(short.generate, self._model, **self._static))
        if self._model.device.type == "cuda" and not hasattr(self._model, "_compiled_call"):
            raise RuntimeError("transformers did not compile the step")
        torch.cuda.empty_cache()
        return seconds

    def measure(self) -> dict[str, float]:
        """Milliseconds for each new token."""
        self._weights.separate()
        rounds = {}
        if EAGER in self._case.peers:
            with sdpa_kernel(_WITHOUT_CUDNN):  # which would plan anew for every token
                prompt = 8 if _is_long(self._case) else self._case.prompt
                replace(self._case, prompt=prompt, new_tokens=2).generate(self._model)
                rounds[EAGER] = self._call()
        if COMPILED in self._case.peers:
            with torch.compiler.set_stance("fail_on_recompile"):
                rounds[COMPILED] = _better_of_two(self._case, functools.partial(self._call, **self._static))
        return {name: sum(best) / self._case.new_tokens for name, best in rounds.items()}

    def _call(self, **options: Any) -> tuple[float, float]:
        stopwatch = Stopwatch(self._model.device)
        self._case.generate(self._model, max_new_tokens=PEERS_TOKENS, logits_processor=[stopwatch], **options)
        prompt, *steps = stopwatch.laps()
        return prompt, statistics.median(steps[PEERS_FIRST_STEADY_STEP:]) * (self._case.new_tokens - 1)
