"""The checks: a converted model against the unconverted one in fp32, and any contender against eager."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bench import accuracy
from bench.results import Entry
from bench.steps.cases import EAGER, OURS_FP8, StepCase
from bench.steps.contenders import Step, step_of, twin
from bench.steps.networks import DECODERS, MIXTURES, Batch, Workload

# With random weights any first loss is near the logarithm of the vocabulary. The job's mean shows what was learnt.
FIRST_LOSS_LIMIT, MEAN_LOSS_LIMIT = 0.01, 0.03
FP8_FACTOR = torch.finfo(torch.float8_e4m3fn).eps / torch.finfo(torch.bfloat16).eps  # how much coarser it rounds


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


def without_dropout(model: nn.Module) -> nn.Module:
    """A twin. Eval mode would change more than dropout, such as whether the loss is fused."""
    model = twin(model)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def results(step: Step, batch: Batch) -> list[Tensor]:
    """The loss or the logits, and then any gradients, which are taken off the parameters."""
    found = [step(batch), *gradients_of(step.model)]
    step.model.zero_grad()
    return found


def gradients_of(model: nn.Module) -> list[Tensor]:
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def against_fp32(case: StepCase, workload: Workload, step: Step, contender: str) -> list[dict[str, float]]:
    """The errors of a step without dropout, and eager's. Raises if the step is wrong."""
    truths = _truths(case, workload)
    references = results(step_of(EAGER, case, workload, without_dropout(workload.model)), workload.batch)
    factor = FP8_FACTOR if contender == OURS_FP8 else 2
    return accuracy.check_model(results(step, workload.batch), references, truths, factor)


def disagreement(case: StepCase, entry: Entry, reference: Entry) -> str | None:
    """How a contender's warm-up differs from the reference's, by more than rounding and dropout explain."""
    if case.has_gradients:
        pairs = {
            "first loss": (entry.sizes[0], reference.sizes[0], FIRST_LOSS_LIMIT),
            "first gradients' norm": (entry.sizes[1], reference.sizes[1], accuracy.PEER_LIMIT),
        }
    else:
        pairs = {"logits' norm": (entry.sizes[0], reference.sizes[0], accuracy.PEER_LIMIT)}
    if entry.mean_loss is not None and reference.mean_loss is not None:
        pairs["mean loss"] = entry.mean_loss, reference.mean_loss, MEAN_LOSS_LIMIT
    for name, (found, expected, limit) in pairs.items():
        if not abs(found - expected) <= limit * expected:
            return f"its {name} is {found:.4g}, against {expected:.4g}"
    return None


def _truths(case: StepCase, workload: Workload) -> list[Tensor]:
    model = copy.deepcopy(without_dropout(workload.model)).float().train(case.has_gradients)
    inputs, labels, mask, others = workload.batch
    batch = Batch(_widened(inputs), labels, mask, {name: _widened(x) for name, x in others.items()})
    # TF32 has three more bits than bf16. cuDNN would take many seconds to plan, but torch's own 3-D convolution takes
    # one sample at a time, and a vision tower gives it one for each patch.
    needs_cudnn = any(isinstance(module, nn.Conv3d) for module in model.modules())
    with _tf32(), torch.backends.cudnn.flags(enabled=needs_cudnn):
        step = Step(case, Workload(model, batch), model, autocast=False)
        if not (case.has_gradients and case.network.group in (DECODERS, MIXTURES)):
            return results(step, batch)
        # A sequence at a time, because attention in fp32 may hold all its scores.
        sequences = zip(batch.inputs.split(1), batch.labels.split(1), strict=True)
        losses = [step(Batch(*sequence)) for sequence in sequences]
    return [torch.stack(losses).mean(), *(gradient.div_(len(losses)) for gradient in gradients_of(model))]


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


@contextmanager
def _tf32() -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
