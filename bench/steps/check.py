"""The check of a converted model against the unconverted one in fp32."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bench import accuracy
from bench.steps.cases import EAGER, TRAINING, Case
from bench.steps.contenders import Step, step_of
from bench.steps.networks import DECODERS, MIXTURES, Workload


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


def results(step: Step) -> list[Tensor]:
    """The loss or the logits, and then any gradients, which are taken off the parameters."""
    found = [step(), *(parameter.grad for parameter in step.model.parameters() if parameter.grad is not None)]
    step.model.zero_grad()
    return found


def check(
    case: Case, workload: Workload, steps: dict[str, Step], evaluating: bool
) -> dict[str, list[dict[str, float]] | str]:
    """For each step, its errors and eager's, or how it is wrong."""
    truths = _truths(case, workload, evaluating)
    references = results(step_of(EAGER, case, workload, evaluating))
    verdicts: dict[str, list[dict[str, float]] | str] = {}
    for name, step in steps.items():
        try:
            verdicts[name] = accuracy.check_model(results(step), references, truths)
        except accuracy.WrongResultError as error:
            verdicts[name] = str(error)
    return verdicts


def _truths(case: Case, workload: Workload, evaluating: bool) -> list[Tensor]:
    model = copy.deepcopy(workload.model).float().train(case.mode == TRAINING and not evaluating)
    exact = workload._replace(model=model)
    # TF32 has three more bits than bf16. cuDNN would take many seconds to plan.
    with _tf32(), torch.backends.cudnn.flags(enabled=False):
        if case.group not in (DECODERS, MIXTURES):
            return results(Step(case, exact, model, autocast=False))
        # A sequence at a time, because attention in fp32 may hold all its scores.
        sequences = zip(workload.inputs.split(1), workload.labels.split(1), strict=True)
        losses = [Step(case, Workload(model, *sequence), model, autocast=False)() for sequence in sequences]
    gradients = [parameter.grad.div_(len(losses)) for parameter in model.parameters() if parameter.grad is not None]
    return [torch.stack(losses).mean(), *gradients]


@contextmanager
def _tf32() -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
