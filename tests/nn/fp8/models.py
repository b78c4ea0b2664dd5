"""A model in fp8, beside the same one in plain torch with its operands rounded."""

import contextlib
import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import triton_tiles as tt
from tests.nn.families import tiny
from tests.nn.twins import swiglu
from tests.ops.fp8 import reference
from tests.support import HAS_GPU

ONE_BLOCK = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_key_value_heads": 2}
# Sums in another order tip a few roundings, and more on tensor cores. Each product in 16 bits would add 0.04.
TOLERANCE = 0.04 if HAS_GPU else 0.02


def small(family, **options):
    """With weights that keep the activations near 1."""
    model = tiny(family, **ONE_BLOCK | options)
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x.ndim > 1):
            parameter.mul_(2.5 * max(parameter.shape[-2:]) ** -0.5)
    return model


def in_fp8(model):
    return [name for name, module in model.named_modules() if vars(module).get("_is_in_fp8")]


def twins(model, **options):
    ours = tt.nn.convert(copy.deepcopy(model), precision="fp8", **options)
    for name in in_fp8(ours):
        layer = model.get_submodule(name)
        layer.forward = partial(_rounded_forward, layer, ours.get_submodule(name).weight if options else None)
    for module in list(model.modules()):
        if hasattr(module, "down_proj"):
            module.forward = partial(_gated_forward, module)
        elif activation := getattr(module, "act", None) or (hasattr(module, "fc1") and module.activation_fn):
            activation.forward = partial(reference.with_saved_slope, activation.forward)
    return ours, model


def _gated_forward(mlp, x):
    halves = mlp.gate_up_proj(x).chunk(2, -1) if hasattr(mlp, "gate_up_proj") else (mlp.gate_proj(x), mlp.up_proj(x))
    with contextlib.ExitStack() as hooks:
        for narrow in getattr(mlp.down_proj, "lora_A", {}).values():  # whose result is saved, and not made again
            saved = F.linear(swiglu(*halves), narrow.weight)
            hooks.enter_context(narrow.register_forward_hook(lambda _, __, y, saved=saved: y + (saved - y).detach()))
        return reference.gated(mlp.down_proj, swiglu, *halves)


def _rounded_forward(layer, quantized, x):
    if quantized is not None:
        return reference.linear(x, quantized.dequantize(), layer.bias, is_rounded=True)
    return reference.linear(x, layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias)
