"""The tensors of one call of an expert layer, their checks, and the ragged branch that they come to."""

import functools
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues.ir.composition import identity
from ...epilogues.ir.program import Builder, Output, Program
from ...epilogues.ir.serialization import parse
from ...plans.product.spec import Storage
from ..branch.branch import Adapter, Argument, Branch, Columns, Layer, Product, ResultView, Routing, TracedEpilogue
from ..common import checks
from ..common.arguments import OPERAND_TYPES, accumulator_type, check_matching_dtype
from ..common.distributed import check_not_distributed
from ..fp8.recipe import Recipe
from ..product.checks import check_bias
from ..quantized.tensor import Quantized

MOST_EXPERTS = 1024  # a program of the sort counts for every expert
WEIGHTS, INDEX = 1, 2  # their places in the branch


class LowRank(NamedTuple):
    """Adds `scale * up @ down` to a weight. `down` is (experts, rank, in), and `up` is (experts, out, rank)."""

    down: Tensor
    up: Tensor
    scale: float


class Projection(NamedTuple):
    """`weight`, a tensor or a `Quantized`, is (experts, out, in) unless it `is_transposed`."""

    weight: Any
    is_transposed: bool = False
    bias: Tensor | None = None
    adapters: Sequence[LowRank] = ()
    recipe: Recipe | None = None

    @property
    def matrices(self) -> Any:
        """(experts, in, out)."""
        return self.weight if self.is_transposed else self.weight.mT

    @property
    def tensors(self) -> list[Tensor]:
        """In the order of their places in the branch."""
        tensors = self.weight._tensors if isinstance(self.weight, Quantized) else [self.weight]
        if self.bias is not None:
            tensors.append(self.bias)
        for adapter in self.adapters:
            tensors += [adapter.down, adapter.up]
        return tensors

    @property
    def form(self) -> "_Form":
        storage = self.weight._storage if isinstance(self.weight, Quantized) else None
        scale = self.adapters[0].scale if self.adapters else None
        return _Form(storage, self.is_transposed, self.bias is not None, scale, self.recipe)

    def check(self, name: str, x: Tensor, experts: int, casts: bool) -> None:
        if not isinstance(self.weight, Quantized):
            checks.check_tensor(name, self.weight, OPERAND_TYPES)
            check_not_distributed(name, self.weight, "an expert layer")
            check_matching_dtype(name, self.weight, "x", x, casts)
        checks.check_device(name, self.tensors[0], x.device)
        if self.weight.ndim != 3 or 0 in self.weight.shape or self.weight.shape[0] != experts:
            raise ValueError(f"{name} must have a matrix for each expert, and none may be empty")
        if self.bias is not None:
            check_bias(self.bias, experts, self.matrices)
            check_matching_dtype(f"{name}'s bias", self.bias, "x", x, casts)
        _, inputs, outputs = self.matrices.shape
        for down, up, _ in self.adapters:
            checks.check_device(f"{name}'s adapter", down, x.device)
            checks.check_device(f"{name}'s adapter", up, x.device)
            if (down.shape, up.shape) != ((experts, up.shape[-1], inputs), (experts, outputs, up.shape[-1])):
                raise ValueError(f"{name}'s adapter has factors of shapes {tuple(up.shape)} and {tuple(down.shape)}")


class _Form(NamedTuple):
    """What a branch needs to know of a projection, besides its sizes."""

    storage: Storage | None
    is_transposed: bool
    has_bias: bool
    adapter_scale: float | None
    recipe: Recipe | None


class ExpertLayer(NamedTuple):
    """`x` is (..., in), and the router's index and weights are (..., top_k).

    The `activation` is a stored program, or empty if it cannot be one. If it has two inputs, the gate's columns come
    first, or are `interleaved`.
    """

    x: Tensor
    top_k_weights: Tensor
    top_k_index: Tensor
    up: Projection
    down: Projection
    activation: str
    interleaved: bool

    @property
    def tensors(self) -> list[Tensor]:
        return [self.x, self.top_k_weights, self.top_k_index, *self.up.tensors, *self.down.tensors]

    def check(self, casts: bool) -> None:
        """Where autocast `casts`, the operands' types may still differ."""
        x, weights, index = self.x, self.top_k_weights, self.top_k_index
        checks.check_tensor("x", x, OPERAND_TYPES)
        checks.check_tensor("top_k_weights", weights, OPERAND_TYPES)
        checks.check_tensor("top_k_index", index, [torch.int32, torch.int64])
        checks.check_device("top_k_weights", weights, x.device)
        checks.check_device("top_k_index", index, x.device)
        self.up.check("the up projection", x, self.up.weight.shape[0], casts)
        self.down.check("the down projection", x, self.up.weight.shape[0], casts)
        if x.ndim == 0 or x.shape[-1] != self.up.matrices.shape[1]:
            raise ValueError(f"x has shape {tuple(x.shape)}, but the experts take {self.up.matrices.shape[1]} features")
        if index.ndim == 0 or index.shape[:-1] != x.shape[:-1] or weights.shape != index.shape:
            raise ValueError(
                f"top_k_index has shape {tuple(index.shape)} and top_k_weights {tuple(weights.shape)}; both must be "
                f"(..., top_k), with a row for each token of x, which has shape {tuple(x.shape)}"
            )

    def branch(self, dtype: torch.dtype) -> Branch:
        """For a checked layer, whose products are in `dtype`. The activation may come from a stored model."""
        (experts, _, width), (_, hidden, outputs) = self.up.matrices.shape, self.down.matrices.shape
        if experts > MOST_EXPERTS:
            raise ValueError(f"there are {experts} experts; the limit is {MOST_EXPERTS}")
        activation = parse(self.activation)
        inputs, (first, *others) = len(activation.inputs), activation.outputs
        is_elementwise = not (activation.group or activation.reads_indices or others or first.reduction)
        if not is_elementwise or activation.inputs != (accumulator_type(dtype),) * inputs or inputs not in (1, 2):
            raise ValueError("the experts' activation must be an elementwise function of one or two accumulators")
        if width != inputs * hidden or (self.interleaved and inputs == 1):
            raise ValueError(
                f"the up projection gives {width} features and the down projection takes {hidden}, which does not suit "
                f"an activation of {inputs} input(s)"
            )
        sizes = self.x.ndim - 1, int(hidden), int(outputs)
        return _shared_branch(self.up.form, self.down.form, activation, self.interleaved, dtype, *sizes)


@functools.lru_cache(256)  # a model's layers share their branch, and with it the recordings
def _shared_branch(
    up: _Form,
    down: _Form,
    activation: Program,
    is_interleaved: bool,
    dtype: torch.dtype,
    leading_axes: int,
    hidden: int,
    outputs: int,
) -> Branch:
    places, wide, inputs = count(INDEX + 1), accumulator_type(dtype), len(activation.inputs)
    first, second = _layer(up, places, dtype), _layer(down, places, dtype)
    builder = Builder([wide] * (inputs + 1))
    (activated,) = builder.inline(activation, range(inputs))
    weighted = builder.finish([Output(builder.emit("mul", wide, builder.cast(activated.value, wide), inputs), dtype)])
    halves = tuple(Columns(first, half * hidden, (half + 1) * hidden) for half in range(inputs))
    steps = (
        (Product(halves, TracedEpilogue(weighted, (Argument(WEIGHTS, (-1, 1)),))),),
        (Product((Columns(second, 0, outputs),), TracedEpilogue(identity(wide, dtype))),),
    )
    view = ResultView((outputs,), tuple(range(leading_axes + 1)))
    return Branch(steps, (view,), leading_axes, dtype, False, Routing(INDEX, WEIGHTS, is_interleaved))


def _layer(form: _Form, places: Iterator[int], dtype: torch.dtype) -> Layer:
    weight, *scales = [next(places) for _ in range(form.storage.tensors if form.storage else 1)]
    bias, adapter = next(places) if form.has_bias else None, None
    if form.adapter_scale is not None:
        builder = Builder([wide := accumulator_type(dtype)])
        scaled = builder.finish([Output(builder.emit("mul", wide, 0, builder.const(form.adapter_scale, wide)), dtype)])
        adapter = Adapter(next(places), next(places), scaled, None)
    stored = (scales[0], form.storage) if form.storage else None
    return Layer(weight, form.is_transposed, bias, adapter, stored, form.recipe)
