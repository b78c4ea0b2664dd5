"""A model in fp8, beside the same one in plain torch with its operands rounded."""

import copy
from functools import partial

import torch
from torch import nn

import triton_tiles as tt
from tests.nn.families import tiny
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
    return [name for name, module in model.named_modules() if vars(module).get("_precision")]


def twins(model, **options):
    ours = tt.nn.convert(copy.deepcopy(model), precision="fp8", **options)
    for name in in_fp8(ours):
        layer = model.get_submodule(name)
        layer.forward = partial(_rounded_forward, layer, ours.get_submodule(name).weight if options else None)
    return ours, model


def _rounded_forward(layer, quantized, x):
    if quantized is not None:
        return reference.linear(x, quantized.dequantize(), layer.bias, is_rounded=True)
    return reference.linear(x, layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias)
