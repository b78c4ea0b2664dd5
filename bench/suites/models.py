"""Whole models, converted against unconverted, timed as they are run: from Python, with no CUDA graph."""

import copy
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import triton_tiles as tt
from bench import accuracy, inductor, networks
from bench.networks import Workload
from bench.race import OURS
from bench.suite import Case, Measurement, Suite
from bench.timing import STEP_ROUNDS, StepTimer, compete
from triton_tiles.runtime.precompile import compiling_together

# At its initial scale of 1e-6 no block would show in the result, right or wrong.
CONVNEXT = partial(networks.classifier, "convnext_tiny", ls_init_value=0.1)
EFFICIENTNET = partial(networks.classifier, "efficientnet_b0")
NETWORKS = {
    "GPT-2, 12x1024 tokens": partial(networks.gpt2, 12, 1024),
    "Llama-3-8B MLP, 16384 tokens": partial(networks.llama_mlp, 16384, 4096, 14336),
    "ConvNeXt-T, 128 images": partial(CONVNEXT, 128, 224),
    "EfficientNet-B0, 256 images": partial(EFFICIENTNET, 256, 224),
}
LARGE_BATCHES = {
    "ConvNeXt-T, 256 images": partial(CONVNEXT, 256, 224),
    "EfficientNet-B0, 512 images": partial(EFFICIENTNET, 512, 224),
}


class Runner:
    """One contender's inference or training, as its model's mode says."""

    def __init__(self, workload: Workload, compiled: bool = False, autocast: bool = True) -> None:
        model, x, target, predict, loss = workload
        self._model, self._x, self._gradient = model, x, None if loss else target
        self._autocast = autocast and model.training

        def forward(x: Tensor) -> Tensor:
            return loss(predict(model, x), target) if loss and model.training else predict(model, x)

        self._forward = inductor.compile_model(forward) if compiled else forward

    def step(self, optimizer: torch.optim.Optimizer | None = None) -> list[Tensor]:
        """Returns the prediction, or in training with no optimizer, the parameters' gradients."""
        model = self._model
        with (
            torch.set_grad_enabled(model.training),
            torch.autocast(self._x.device.type, torch.bfloat16, self._autocast),
        ):
            result = self._forward(self._x)
        if not model.training:
            return [result]
        result.backward(self._gradient)
        self._x.grad = None
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
            return []
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        model.zero_grad()
        return gradients


class Contest(NamedTuple):
    workload: Workload
    ours: Runner
    peer: Runner


def converted_twin(model: nn.Module) -> nn.Module:
    """On the same parameters, so that the contenders' peaks of memory stand on the same base."""
    return tt.nn.convert(copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()}))


def peak_bytes(step: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


_warmed: dict[str, Contest] = {}


@dataclass(frozen=True)
class ModelRace(Case):
    network: Callable[[], Workload]
    training: bool
    compiled: bool
    device: str = "cuda"

    def warm_ups(self) -> dict[str, Callable[[], None]]:
        return {"tune" if self.compiled else "compile": lambda: _warmed.update({self.name: self._warm()})}

    def measure(self) -> Measurement:
        contest = _warmed.pop(self.name, None) or self._warm()
        errors = self._check(contest)
        parameters = contest.workload.model.parameters()
        optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True) if self.training else None
        peer = "torch.compile" if self.compiled else "eager"
        steps = {OURS: partial(contest.ours.step, optimizer), peer: partial(contest.peer.step, optimizer)}
        timers = {name: StepTimer(step) for name, step in steps.items()}
        times, noise = compete(timers, [peer], STEP_ROUNDS)
        peaks = {name: peak_bytes(step) for name, step in steps.items()}
        figures: dict[str, float | str] = {f"{name}, GiB": peak / 2**30 for name, peak in peaks.items()}
        figures[f"memory / {peer}"] = peaks[OURS] / peaks[peer]
        figures |= {f"{name}, host ms": timer.host_time / 1e3 for name, timer in timers.items()}
        figures["ratio of GPU times"] = timers[peer].gpu_time() / timers[OURS].gpu_time()
        return Measurement(times[OURS] / 1e3, {peer: times[peer] / 1e3}, {}, noise, errors, figures)

    def _workload(self) -> Workload:
        """Training keeps fp32 parameters under autocast, and inference has everything in bf16."""
        torch.manual_seed(0)
        with torch.device(self.device):
            workload = self.network()
        workload.model.train(self.training)
        return workload if self.training else workload.in_type(torch.bfloat16)

    def _warm(self) -> Contest:
        # A training step is slow to compile, so meanwhile another process puts the peer's into Inductor's cache.
        helper = multiprocessing.get_context("spawn").Process(target=self._cache_peer, args=inductor.turns_taken)
        if self.compiled and self.training:
            helper.start()
        workload = self._workload()
        ours = Runner(workload._replace(model=converted_twin(workload.model)), self.compiled)
        with compiling_together():
            ours.step()
        peer = Runner(workload, self.compiled)
        if helper.pid:
            torch.cuda.empty_cache()  # other cases share the card while this one waits
            helper.join()
        peer.step()
        return Contest(workload, ours, peer)

    def _cache_peer(self, locks: Path | None = None) -> None:
        if locks:
            inductor.take_turns(locks)
        inductor.exit_once_compiled()
        Runner(self._workload(), compiled=True).step()

    def _check(self, contest: Contest) -> list[dict[str, float]]:
        """The truth is the unconverted model in fp32. Its results are freed before anything is timed."""
        exact = contest.workload._replace(model=copy.deepcopy(contest.workload.model)).in_type(torch.float32)
        with torch.backends.cudnn.flags(enabled=False):  # it would use TF32, and take many seconds to plan
            truths = Runner(exact, autocast=False).step()
        return accuracy.check_model(contest.ours.step(), contest.peer.step(), truths)


def suite(name: str, about: str, compiled: bool) -> Suite:
    cases = [
        ModelRace(f"{label}, {'training' if training else 'inference'}", network, training, compiled)
        for label, network in NETWORKS.items()
        for training in (True, False)
    ]
    return Suite(name, about, cases, unit="ms", resident=True)


SUITES = [
    suite(
        "models",
        "`tt.nn.convert` against eager with torch's default settings. Weights are random, dropout is off and images "
        "are 224×224, channels last. Inference is in bf16; a training step is forward and backward under bf16 "
        "autocast, and fused AdamW. Memory is the whole peak. Where the host time nears the step's, Python may be "
        "the limit; the ratio of GPU times leaves it out, by giving the host a head start.",
        compiled=False,
    ),
    suite(
        "models-compiled",
        "The cases of models, converted and compiled against compiled alone, in torch.compile's default mode.",
        compiled=True,
    ),
    Suite(
        "models-large",
        "The image models' training steps at twice the batch, which gives a slow host time to keep up.",
        [ModelRace(f"{label}, training", network, True, False) for label, network in LARGE_BATCHES.items()],
        unit="ms",
        resident=True,
    ),
]
