"""An epilogue follows the Python values that it reads from outside, and refuses those that it cannot follow."""

import functools
import random
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import triton_tiles as tt
from tests.support import DEVICE, quarters

SCALE = 2.0


def of_a_global():
    return lambda acc: acc * SCALE, lambda value: globals().update(SCALE=value)


def of_an_attribute():
    model = SimpleNamespace(config=SimpleNamespace(scale=None))
    return lambda acc: acc * model.config.scale, functools.partial(setattr, model.config, "scale")


def of_a_dictionary():
    settings = {}
    return lambda acc: acc * settings.get("scale", 1), lambda value: settings.update(scale=value)


def of_a_helper():
    scales = [None]

    def helper(y):
        return y * scales[0]

    return lambda acc: helper(acc.abs()), functools.partial(scales.__setitem__, 0)


def of_a_module():
    module = nn.LeakyReLU()
    return lambda acc: module(acc), functools.partial(setattr, module, "negative_slope")


def of_a_groups_size():
    config = SimpleNamespace(size=None)

    def flipped(acc):
        return acc.unflatten(-1, (-1, config.size)).flip(-1).flatten(-2)

    return flipped, lambda value: setattr(config, "size", int(value))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "make", [of_a_global, of_an_attribute, of_a_dictionary, of_a_helper, of_a_module, of_a_groups_size]
)
def test_a_changed_value_is_followed(make, compiled):
    (function, change), x = make(), quarters(4, 8)
    epilogue = tt.epilogue(function)

    def call(x):
        return tt.copy(x, epilogue=epilogue)

    if compiled:
        torch._dynamo.reset()
        call = torch.compile(call, backend="eager", fullgraph=True)
    for value in (2.0, 4.0, 2.0):
        change(value)
        assert torch.equal(call(x), function(x))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("random", lambda acc, flag: acc * random.random()),
        ("time", lambda acc, flag: acc * time.time()),
        ("is_grad_enabled", lambda acc, flag: acc if torch.is_grad_enabled() else -acc),
        ("is", lambda acc, flag: acc if flag is True else -acc),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(name, function):
    with pytest.raises(tt.EpilogueError, match=f"cannot use `{name}`"):
        tt.copy(torch.ones(4, 8, device=DEVICE), epilogue=tt.epilogue(function), args=(True,))
