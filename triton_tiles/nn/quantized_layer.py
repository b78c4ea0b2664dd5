"""How a module holds quantised weights, and the linear layer that has one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..integrations.checkpoints.resuming import take_saved_weight
from ..ops.branch.linear import gains_from_fp8
from ..ops.common.distributed import any_distributed
from ..ops.product.api import linear
from ..ops.quantized.api import stored_linear
from ..ops.quantized.tensor import Quantized
from .called import note_call
from .layers import linear_in_fp8
from .quantized_parameter import PermutedParameter, QuantizedParameter, refuse_writing
from .subclasses import Mixin

NO_TENSOR_PARALLELISM = "quantised weights cannot be split by tensor or expert parallelism; fully_shard shards them"
_PARTS = ("packed", "scale", "zero_points", "order")


class Held(NamedTuple):
    """How a weight is stored. If it `was_transposed`, the parameter had its last two axes the other way round.

    `names` are those of the module's parameters that hold its data, its scales and perhaps its zero points.
    """

    format: str
    block: tuple[int, ...]
    shape: tuple[int, ...]
    was_transposed: bool
    storage: tuple[int, ...]
    names: tuple[str, ...] = ()


def _parts(name: str, weight: Quantized) -> dict[str, Tensor]:
    """By the names of the parameters that would hold them."""
    data = weight._data.view(torch.uint8) if weight.format == "fp8" else weight._data
    tensors = data, weight.scales, weight.zero_points, weight.order if isinstance(weight, PermutedParameter) else None
    return {f"{name}_{part}": x for part, x in zip(_PARTS, tensors, strict=True) if x is not None}


class QuantizedModule(Mixin):
    """A parameter `w` becomes the frozen parameters `w_packed` and `w_scale`, and the attribute `w` a `Quantized`.

    Some weights also have `w_zero_points`, and `w_order`. fp8 is held as bytes, which no library takes for floats.
    """

    _held: Mapping[str, Held] = {}
    _is_in_fp8 = False
    _places: tuple[str, ...] = ()  # its parameters' names before it was quantised, in their order
    _dtype: torch.dtype  # what the weights dequantise to. It follows the model's casts.

    def _hold(self: Any, name: str, weight: Quantized, was_transposed: bool) -> None:
        """`weight` has a row for each output."""
        tensors = _parts(name, weight)
        names = tuple(key for key in tensors if key != f"{name}_order")
        storage = (weight.sorted if isinstance(weight, PermutedParameter) else weight)._storage
        held = Held(weight.format, weight.block, tuple(weight.shape), was_transposed, tuple(storage), names)
        self._parameters.pop(name, None)
        self._parameters.update({key: nn.Parameter(x.contiguous(), requires_grad=False) for key, x in tensors.items()})
        vars(self).update(_held={**self._held, name: held}, _dtype=weight.dtype)

    def _with_weights(self: Any, weights: Mapping[str, nn.Parameter]) -> dict[str, Any]:
        """Its parameters, with these where they once were. PEFT nests adapters in that order, and saves them by it."""
        found = {**weights, **{name: x for name, x in self._parameters.items() if name not in weights}}
        return {name: found[name] for name in self._places if name in found} | found

    def _stored_names(self: Any, name: str) -> list[str]:
        """Of all the parameters that hold a weight."""
        return [key for key in (*self._held[name].names, f"{name}_order") if key in self._parameters]

    def _tensors(self: Any, name: str) -> list[Tensor]:
        return [self._parameters[key] for key in self._held[name].names]

    def _stored(self: Any, name: str, parameters: Any = None) -> Quantized:
        """With a row for each output. Its tensors are the module's own, unless others are given by name."""
        held, parameters = self._held[name], self._parameters if parameters is None else parameters
        data, scales, *zero_points = (parameters[key] for key in held.names)
        weight = object.__new__(QuantizedParameter)  # the constructor's checks are slow, and each op makes them again
        weight._data, weight.scales, weight.zero_points = data, scales, zero_points[0] if zero_points else None
        weight.format, weight.block, weight.dtype = held.format, held.block, self._dtype
        weight._columns, weight._is_transposed = held.shape[-1], False
        return PermutedParameter(weight, parameters[f"{name}_order"]) if f"{name}_order" in parameters else weight

    def __getattr__(self, name: str) -> Any:
        if name not in self._held:
            return super().__getattr__(name)  # type: ignore[misc]
        return self._stored(name).mT if self._held[name].was_transposed else self._stored(name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name in self._held:  # PEFT gives a layer its own weight back when it unloads
            if not (isinstance(value, Quantized) and value._data.is_set_to(self._tensors(name)[0])):
                refuse_writing()
        elif isinstance(value, nn.Parameter) and name in self._parameters:  # FSDP's way to swap a shard in and out
            self._parameters[name] = value
        elif isinstance(value, Tensor) and name.startswith(tuple(f"{x}_{y}" for x in self._held for y in _PARTS)):
            self._parameters[name] = nn.Parameter(value, requires_grad=False)  # DataParallel's, for a replica
        elif name == "forward" and "_parallel" in (getattr(value, "__module__", None) or ""):
            raise NotImplementedError(NO_TENSOR_PARALLELISM)  # that wrapper would sum results that are whole already
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and any_distributed([param]):
            raise NotImplementedError(NO_TENSOR_PARALLELISM)
        super().register_parameter(name, param)  # type: ignore[misc]

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Stored tensors move with the model, but keep their types."""
        stored = [self._parameters[key] for name in self._held for key in self._stored_names(name)]

        def keeping_stored_types(x: Tensor) -> Tensor:
            changed = fn(x)
            return x.to(changed.device) if changed.dtype != x.dtype and any(x is y for y in stored) else changed

        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=stored[0].device)).dtype
        return super()._apply(keeping_stored_types, recurse)  # type: ignore[misc]

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._held:
            if (weight := take_saved_weight(state_dict, prefix + name, self._stored(name))) is not None:
                state_dict.update(_parts(prefix + name, weight))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)  # type: ignore[misc]

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if (of_model_type := self._buffers.pop("_of_model_type", None)) is not None:  # a pickle that holds buffers
            self._dtype = of_model_type.dtype
            for name, held in self._held.items():
                self._held[name] = held = held._replace(names=(f"{name}_packed", f"{name}_scale"))
                self._parameters.update({key: nn.Parameter(self._buffers.pop(key), False) for key in held.names})

    def extra_repr(self) -> str:
        own = super().extra_repr()  # type: ignore[misc]
        return ", ".join(filter(None, [own, f"format={next(iter(self._held.values())).format!r}"]))


class QuantizedLayer(QuantizedModule):
    """For `nn.Linear` and transformers' `Conv1D`. Either way the weight is stored as (out_features, in_features)."""

    def _is_patched(self) -> bool:
        return False  # no other forward could read this weight

    def forward(self: Any, input: Tensor) -> Tensor:
        note_call(self)
        if isinstance(input, Quantized):
            return linear(input, self._stored("weight"), self.bias)
        if self._is_in_fp8 and gains_from_fp8(input):
            return linear_in_fp8(self, input, self._stored("weight"))
        return stored_linear(input, self._tensors("weight"), self._held["weight"].storage, self.bias)


class PermutedLayer(QuantizedLayer):
    """Its weight's columns are stored in `weight_order`, so the input's are gathered in that order."""

    def forward(self: Any, input: Tensor) -> Tensor:
        x, columns = input.dequantize() if isinstance(input, Quantized) else input, self._held["weight"].shape[-1]
        if x.shape[-1:] != (columns,):  # gathering would hide it
            raise ValueError(f"input has shape {tuple(x.shape)}, but the layer takes {columns} features")
        return super().forward(x.index_select(-1, self.weight_order))


def quantized_modules(model: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, QuantizedModule)}
