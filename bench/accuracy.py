"""The checks that a result passes before it is timed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# In fp64 torch's result is the truth itself, so only an allowance for the order of summation is left.
FP64_LIMIT = 1e-12
# Peers round where they like. This is enough to show that they compute the same function.
PEER_LIMIT = 0.1


class WrongResultError(Exception):
    pass


def relative_error(result: Tensor, truth: Tensor) -> float:
    """The largest error over the largest true value; NaN if the result holds one."""
    if result.shape != truth.shape:
        raise WrongResultError(f"a result has shape {tuple(result.shape)}, not {tuple(truth.shape)}")
    error = torch.linalg.vector_norm(truth - result, ord=torch.inf).item()
    return error / (torch.linalg.vector_norm(truth, ord=torch.inf).item() or 1.0)


def check_peer(name: str, results: Sequence[Tensor], truths: Sequence[Tensor], limit: float = PEER_LIMIT) -> None:
    for index, (result, truth) in enumerate(zip(results, truths, strict=True)):
        if not (error := relative_error(result, truth)) <= limit:
            raise WrongResultError(f"result {index} of {name} is off by {error:.3g}")


def check_ours(
    results: Sequence[Tensor], references: Sequence[Tensor], truths: Sequence[Tensor], allowed: float = FP64_LIMIT
) -> list[dict[str, float]]:
    """Allow each result twice the error of torch's in the same type plus one rounding, or `allowed` if that is more."""
    errors = []
    for index, (result, reference, truth) in enumerate(zip(results, references, truths, strict=True)):
        if result.dtype != reference.dtype:
            raise WrongResultError(f"our result {index} is {result.dtype}, not {reference.dtype}")
        ours, torchs = relative_error(result, truth), relative_error(reference, truth)
        limit = max(2 * torchs + torch.finfo(result.dtype).eps / 2, allowed)
        if not ours <= limit:
            raise WrongResultError(
                f"our result {index} is off by {ours:.3g} and torch's by {torchs:.3g}; the limit is {limit:.3g}"
            )
        errors.append({"ours": ours, "torch": torchs, "limit": limit})
    return errors


def check_model(
    results: Sequence[Tensor], references: Sequence[Tensor], truths: Sequence[Tensor], factor: float = 2
) -> list[dict[str, float]]:
    """As `check_ours`, but in the 2-norm of many results together: one value's error in a deep model is erratic.

    Vectors, matrices, depthwise filters and other filters are judged apart, so that the large do not hide the small.
    Ours may have `factor` times torch's error.
    """

    def norm(tensors: Iterable[Tensor]) -> float:
        return torch.stack([torch.linalg.vector_norm(x, dtype=torch.float64) for x in tensors]).norm().item()

    kinds: dict[object, list[tuple[Tensor, Tensor, Tensor]]] = {}
    for result, reference, truth in zip(results, references, truths, strict=True):
        kinds.setdefault((truth.ndim, truth.shape[1:2] == (1,)), []).append((result, reference, truth))
    errors = []
    for kind in kinds.values():
        size = norm(truth for *_, truth in kind)
        ours, torchs = (norm(found[2] - found[side] for found in kind) / size for side in (0, 1))
        limit = factor * torchs + torch.finfo(torch.bfloat16).eps / 2
        if not ours <= limit:
            raise WrongResultError(
                f"our results are off by {ours:.3g} and torch's by {torchs:.3g}, among those like "
                f"{tuple(kind[0][2].shape)}; the limit is {limit:.3g}"
            )
        errors.append({"ours": ours, "torch": torchs, "limit": limit})
    return errors


def check_identical(name: str, results: Sequence[Tensor], references: Sequence[Tensor]) -> None:
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        same_layout = result.dtype == reference.dtype and result.stride() == reference.stride()
        if not (same_layout and torch.equal(result, reference)):
            raise WrongResultError(f"result {index} of {name} differs from torch's in type, strides or values")
