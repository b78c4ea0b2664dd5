"""The activations of gated experts that are known by their class, for torch.compile, which cannot guard a trace."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..epilogues import geglu, gelu_tanh, swiglu
from ..epilogues.decorator import Epilogue, epilogue
from ..nn.subclasses import is_as_shipped, type_name
from ..ops.common.torch_private import is_watched


@epilogue
def geglu_tanh(gate: Tensor, up: Tensor) -> Tensor:
    return gelu_tanh(gate) * up


_GATES = {
    "torch.nn.modules.activation.GELU": geglu,
    "torch.nn.modules.activation.SiLU": swiglu,
    "transformers.activations.GELUActivation": geglu,
    "transformers.activations.GELUTanh": geglu_tanh,
    "transformers.activations.NewGELUActivation": geglu_tanh,
    "transformers.activations.SiLUActivation": swiglu,
}
_GELU, _SILU = F.gelu, F.silu


def known_gate(activation: nn.Module) -> Epilogue | None:
    """`activation(gate) * up`, if the activation is a known one that nobody has patched or hooked."""
    gate = _GATES.get(type_name(type(activation)))
    if gate is None or is_watched(activation) or not is_as_shipped(type(activation)):
        return None
    if F.gelu is not _GELU or F.silu is not _SILU:
        return None
    return geglu_tanh if type(activation) is nn.GELU and activation.approximate == "tanh" else gate
