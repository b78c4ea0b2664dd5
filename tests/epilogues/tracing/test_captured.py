"""An epilogue follows the Python values that it reads from outside, and refuses those that it cannot follow."""

import contextvars
import functools
import random
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import triton_tiles as tt
from tests.support import DEVICE, quarters

SCALE = 2.0
OF_CONTEXT, OF_THREAD = contextvars.ContextVar("scale", default=1.0), threading.local()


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


def of_an_array():
    scales = np.zeros(2)
    return lambda acc: acc * float(scales[0]), scales.fill


def of_a_weak_reference():
    module = nn.LeakyReLU()
    owner = weakref.ref(module)
    return lambda acc: acc * owner().negative_slope, functools.partial(setattr, module, "negative_slope")


def of_a_groups_size():
    config = SimpleNamespace(size=None)

    def flipped(acc):
        return acc.unflatten(-1, (-1, config.size)).flip(-1).flatten(-2)

    return flipped, lambda value: setattr(config, "size", int(value))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        *(of_a_global, of_an_attribute, of_a_dictionary, of_a_helper, of_a_module),
        *(of_an_array, of_a_weak_reference, of_a_groups_size),
    ],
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


def test_a_value_that_the_function_imports_is_followed(monkeypatch):
    @tt.epilogue
    def scaled(acc):
        from tests.support import SCALE

        return acc * SCALE

    for value in (2.0, 4.0):
        monkeypatch.setattr("tests.support.SCALE", value, raising=False)
        assert tt.copy(torch.ones(1, 1, device=DEVICE), epilogue=scaled).item() == value


def test_the_default_type_is_followed():
    epilogue, x = tt.epilogue(lambda acc: acc.to(torch.get_default_dtype())), quarters(4, 8)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert tt.copy(x, epilogue=epilogue).dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("random", lambda acc, flag: acc * random.random()),
        ("time", lambda acc, flag: acc * time.time()),
        ("is_grad_enabled", lambda acc, flag: acc if torch.is_grad_enabled() else -acc),
        ("get", lambda acc, flag: acc * OF_CONTEXT.get()),
        ("OF_THREAD", lambda acc, flag: acc * getattr(OF_THREAD, "scale", 1.0)),
        ("globals", lambda acc, flag: acc * globals()["SCALE"]),
        ("round", lambda acc, flag: acc * round(flag, 2)),
        ("is", lambda acc, flag: acc if flag is True else -acc),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(name, function):
    with pytest.raises(tt.EpilogueError, match=f"cannot use `{name}`"):
        tt.copy(torch.ones(4, 8, device=DEVICE), epilogue=tt.epilogue(function), args=(True,))
