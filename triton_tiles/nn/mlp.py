"""The two MLPs. Each is a block whose `forward` is the plain composition, so it fuses into the block round it too."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..epilogues import gelu, swiglu
from ..epilogues.decorator import Epilogue
from ..fusion.block import fusing_forward
from ..ops.common.torch_private import is_watched
from ..ops.product.api import linear
from .called import note_call
from .layers import Linear, layer_input


def _check_activation(activation: Epilogue, names: tuple[str, ...]) -> None:
    """Later it is traced inside other epilogues, whose errors would name those."""
    if not isinstance(activation, Epilogue):
        raise TypeError(
            f"activation must be one of tt.epilogues or a function decorated with @tt.epilogue, not {activation!r}"
        )
    inputs = [torch.ones(2, 3, device="cpu") for _ in names]
    try:
        result = activation(*inputs)
    except TypeError as error:
        raise TypeError(f"activation {activation} must take ({', '.join(names)}): {error}") from error
    if not isinstance(result, Tensor) or result.shape != inputs[0].shape:
        raise ValueError(f"activation {activation} must return one tensor of its input's shape")


def _is_plain(layer: nn.Module) -> bool:
    """Whether a product on its parameters may stand for a call of it. Under torch.fx those are proxies."""
    if type(layer) is not Linear:  # LoRA, a parametrization and FSDP each give it another type
        return False
    if layer._is_in_fp8:  # its own `forward` knows when to use that
        return False
    return not is_watched(layer) and not layer._is_patched() and isinstance(layer.weight, Tensor)


class _Activated(nn.Module):
    def __init__(self, activation: Epilogue, *inputs: str) -> None:
        super().__init__()
        _check_activation(activation, inputs)
        self.activation = activation

    def extra_repr(self) -> str:
        return f"activation={self.activation}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Stored pickles have the activation as `_fusion`."""
        super().__setstate__({"activation" if name == "_fusion" else name: x for name, x in state.items()})


class _PlainMLP(_Activated):
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class _PlainGatedMLP(_Activated):
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))


class MLP(_PlainMLP):
    """`fc2(activation(fc1(x)))`, with the activation and its derivative inside the products."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Epilogue = gelu,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, "acc")
        layer = partial(Linear, bias=bias, device=device, dtype=dtype)
        self.fc1 = layer(in_features, hidden_features)
        self.fc2 = layer(hidden_features, in_features if out_features is None else out_features)

    forward = fusing_forward(_PlainMLP)

    def _unfused(self, original: Any, x: Tensor) -> Tensor:
        """Where no branch runs, as under a compiler, the activation can still be the first product's epilogue."""
        if not _is_plain(self.fc1):
            return original.forward(self, x)
        note_call(self.fc1)
        return self.fc2(linear(layer_input(x), self.fc1.weight, self.fc1.bias, epilogue=self.activation))


class GatedMLP(_PlainGatedMLP):
    """`down_proj(activation(gate_proj(x), up_proj(x)))`, with the activation and its derivative inside the products."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Epilogue = swiglu,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, "gate", "up")
        layer = partial(Linear, bias=bias, device=device, dtype=dtype)
        self.gate_proj = layer(in_features, hidden_features)
        self.up_proj = layer(in_features, hidden_features)
        self.down_proj = layer(hidden_features, in_features if out_features is None else out_features)

    forward = fusing_forward(_PlainGatedMLP)

    def _unfused(self, original: Any, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if not (_is_plain(gate) and _is_plain(up) and (gate.bias is None) == (up.bias is None)):
            return original.forward(self, x)
        note_call(gate, up)
        biases = None if gate.bias is None else (gate.bias, up.bias)
        return self.down_proj(linear(layer_input(x), (gate.weight, up.weight), biases, epilogue=self.activation))
