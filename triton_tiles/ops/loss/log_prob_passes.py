"""The two passes of `linear_log_probs`, which are recorded and replayed as the loss's are.

The forward pass is one product that stores no logits. The backward pass computes them again, a chunk at a time. Each
token's statistics are known by then, so the product's epilogue gives the logits' gradient, with no pass over the rows.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...epilogues.decorator import epilogue
from ...kernels.loss.log_probs import LOWEST_EXPONENT, LogProbResults
from ...kernels.loss.tokens import TokenVectors
from ...plans.loss import LOG_PROB_CHUNKS
from ..common.arguments import accumulator_type
from ..common.op import Call
from ..common.pointwise import pointwise
from . import steps
from .chunks import gradients_in_chunks
from .passes import number, replay_pass
from .scores import Head, capped, class_indices, product, program_of, stored_columns
from .spec import LossSpec

_GROUP = 128  # classes
# A row of the logits' gradient is scaled to about this, so that small probabilities survive in fp16. The entropy's
# gradient can be log(classes) times larger.
_ROW_MAGNITUDE = 1024
_LEAST_ROW_SCALE = 2.0**-100


def _as_exponent(x: Tensor) -> Tensor:
    """Finite, so that `exp(x) * x` is no NaN. `clamp` would take two instructions, and spill."""
    return torch.maximum(x, torch.full_like(x, LOWEST_EXPONENT.value))


@epilogue
def _group_sums(
    logits: Tensor,
    classes: Tensor,
    label: Tensor,
    inverse_temperature: Tensor,
    softcap: Tensor | None,
    reciprocal: Tensor,
) -> tuple[Tensor, ...]:
    """The matrices of `GroupSums`, for one group. Powers of two take half the instructions of `exp`."""
    logits = capped(logits, softcap, reciprocal)
    earlier_peak = torch.where(classes < label, logits, -math.inf).amax(-1, keepdim=True)
    others = torch.where(classes == label, -math.inf, logits)
    label_logit = torch.where(classes == label, logits, -math.inf).amax(-1, keepdim=True)
    peak = others.amax(-1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    exponent = _as_exponent((others - peak) * (inverse_temperature * math.log2(math.e)))
    power = torch.exp2(exponent)
    total, moment = power.sum(-1, keepdim=True), (power * exponent).sum(-1, keepdim=True) * math.log(2)
    return peak, total, moment, label_logit, earlier_peak


@epilogue
def _row_terms(
    counted: Tensor,
    log_prob: Tensor,
    entropy: Tensor,
    of_log_prob: Tensor,
    of_entropy: Tensor,
    inverse_temperature: Tensor,
) -> tuple[Tensor, ...]:
    """A row's scale, and the last three arguments of `_logits_gradient`, from the gradients of a token's results.

    With `p` the softmax, the gradient is `of_log_prob * (is_label - p) - of_entropy * p * (log(p) + entropy)`.
    """
    of_log_prob, of_entropy = torch.where(counted != 0, of_log_prob, 0), torch.where(counted != 0, of_entropy, 0)
    bound = (of_log_prob.abs() + of_entropy.abs()).clamp(min=_LEAST_ROW_SCALE)
    unit = torch.exp2(torch.log2(bound).ceil()) / _ROW_MAGNITUDE  # a power of two, so that scaling rounds nothing
    of_log_prob, of_entropy = of_log_prob / unit, of_entropy / unit
    log_prob = _as_exponent(log_prob)
    at_label = -of_log_prob * torch.expm1(log_prob) - of_entropy * torch.exp(log_prob) * (log_prob + entropy)
    return unit * inverse_temperature, -of_log_prob - of_entropy * entropy, -of_entropy, at_label


@epilogue
def _logits_gradient(
    logits: Tensor,
    classes: Tensor,
    inverse_temperature: Tensor,
    softcap: Tensor | None,
    reciprocal: Tensor,
    label: Tensor,
    peak: Tensor,
    log_total: Tensor,
    intercept: Tensor,
    slope: Tensor,
    at_label: Tensor,
) -> Tensor:
    logits = capped(logits, softcap, reciprocal)
    logits = torch.minimum(logits, peak)  # the forward product may have added in another order, and rounded lower
    log_softmax = _as_exponent((logits - peak) * inverse_temperature - log_total)
    gradient = torch.where(classes == label, at_label, torch.exp(log_softmax) * (intercept + slope * log_softmax))
    return gradient if softcap is None else gradient * (1 - (logits * reciprocal).square())


def _labels(head: Head, x: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each token's label, and whether it counts."""
    counted, label_weight = (x.new_empty(x.shape[:1], dtype=accumulator_type(x.dtype)) for _ in range(2))
    tokens, no_options = TokenVectors(counted=counted, label_weight=label_weight), [None] * 5
    (label,) = steps.weigh_tokens((head.classes, ignore_index), [target, *no_options, *tokens])
    return label, counted


def compute_log_probs(spec: LossSpec, temperature: float, results: LogProbResults) -> None:
    """Fill the results, which are contiguous."""
    replay_pass(_forward, (int(spec.ignore_index),), spec, results, (), number(1 / temperature))


def _forward(ignore_index: int, head: Head, x: Tensor, target: Tensor, *tensors: Tensor) -> None:
    *results, inverse_temperature = tensors
    (label, counted), sums = _labels(head, x, target, ignore_index), []
    indices, whole = class_indices(label, head.classes), head.classes - head.classes % _GROUP
    for start, stop in ((0, whole), (whole, head.classes)):  # the last few classes are one narrower group
        if group := min(stop - start, _GROUP):
            arguments = (label[:, None], inverse_temperature, head.softcap, head.reciprocal)
            program, args = program_of(_group_sums, counted.dtype, indices[start:stop], *arguments, group=group)
            sums += product(x, head, slice(start, stop), program, args)
    steps.finish_log_probs((), [counted, inverse_temperature, *results, *sums])


def compute_gradients(
    spec: LossSpec,
    temperature: float,
    statistics: Tensor,
    result_gradients: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> None:
    """Fill those of the gradients of the input, the linear weight and the bias that are not None."""
    dense = [x.contiguous() for x in result_gradients]  # so that their strides decide no recording
    replay_pass(_backward, (int(spec.ignore_index),), spec, [statistics, *dense], gradients, number(1 / temperature))


def _backward(ignore_index: int, head: Head, x: Tensor, target: Tensor, *tensors: Tensor) -> None:
    statistics, of_log_probs, of_entropy, *gradients, inverse_temperature = tensors
    label, counted = _labels(head, x, target, ignore_index)
    peak, log_total, log_probs, entropy = (statistics[:, index : index + 1] for index in range(statistics.shape[1]))
    arguments = (log_probs, entropy, of_log_probs[:, None], of_entropy[:, None], inverse_temperature)
    program, args = program_of(_row_terms, statistics.dtype, *arguments)
    row_scale, *terms = pointwise.run(Call([counted[:, None]], args, program))
    indices, numbers = class_indices(label, head.classes), (inverse_temperature, head.softcap, head.reciprocal)

    def write(rows: slice, padded: Tensor) -> Tensor:
        chunk, of_rows = padded[:, : head.classes], [y[rows] for y in (label[:, None], peak, log_total, *terms)]
        for columns in stored_columns(chunk):
            program, args = program_of(_logits_gradient, x.dtype, indices[columns], *numbers, *of_rows)
            product(x[rows], head, columns, program, args, chunk[:, columns])
        return row_scale[rows, 0]

    gradients_in_chunks(x, head, write, gradients, LOG_PROB_CHUNKS)
