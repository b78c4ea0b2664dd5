"""What an epilogue may not do is refused, by name and with the user's line."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import recording

A, B, CAPTURED = torch.ones(6, 4), torch.ones(4, 2), torch.ones(2)


class Custom(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


REFUSED = {
    "`softmax`.*reduced value": lambda acc, arg: acc.softmax(0),
    "`sub`.*reduced value.*finish outside": lambda acc, arg: acc - acc.amax(),
    "`sum`.*smaller": lambda acc, arg: (acc, arg.sum()),
    "`__getitem__`.*rows": lambda acc, arg: acc[:64],
    "`chunk`.*rows": lambda acc, arg: acc.chunk(2),
    "`add`.*different rows": lambda acc, arg: acc + acc.t().reshape(acc.shape),
    "`shape`.*pass a size": lambda acc, arg: acc / acc.shape[0],
    "result 1 a value smaller": lambda acc, arg: (acc, arg),
    "`cumsum`": lambda acc, arg: acc.cumsum(-1),
    "`prod`": lambda acc, arg: acc.prod(-1),
    "`matmul`": lambda acc, arg: acc @ acc,
    "`__getitem__`": lambda acc, arg: acc[0],
    "`is_cuda`": lambda acc, arg: acc if acc.is_cuda else -acc,
    "`t_`": lambda acc, arg: acc.t_(),
    "`flip`": lambda acc, arg: acc.flip(0),
    "`view`": lambda acc, arg: acc.view(torch.int32),
    "`size`": lambda acc, arg: acc / acc.size(0),
    "`numel`": lambda acc, arg: acc / acc.numel(),
    "`rand_like`.*random": lambda acc, arg: acc + torch.rand_like(acc),
    "mask for each row": lambda acc, arg: acc * acc.new_empty(acc.shape[0], 1).bernoulli_(0.5),
    "`rrelu`.*random": lambda acc, arg: F.rrelu(acc, training=True),
    "`__bool__`.*branches": lambda acc, arg: acc if acc.sum() > 0 else -acc,
    "`item`": lambda acc, arg: acc * arg.item(),
    "`add`.*captured": lambda acc, arg: acc + CAPTURED,
    "`mul_`.*argument": lambda acc, arg: acc + arg.mul_(2),
    "`lgamma`": lambda acc, arg: acc.lgamma(),
    "`to`.*complex": lambda acc, arg: acc.to(torch.complex64),
    "`round`.*autograd.Function": lambda acc, arg: Custom.apply(acc),
    "returns a float": lambda acc, arg: 1.0,
    "returns 0 results": lambda acc, arg: (),
    "returns 9 results": lambda acc, arg: [acc] * 9,
    "result 0.*captured": lambda acc, arg: CAPTURED,
}


@pytest.mark.parametrize("message", REFUSED)
def test_names_the_operation_and_the_line(message):
    function = REFUSED[message]
    with recording() as plans, pytest.raises(tt.EpilogueError, match=message) as caught:
        tt.matmul(A, B, epilogue=tt.epilogue(function), args=(torch.ones(2),))
    line = (Custom.forward if "Function" in message else function).__code__.co_firstlineno
    assert f'File "{__file__}", line {line}\n' in str(caught.value)
    assert not plans


@pytest.mark.parametrize(
    "function",
    [
        lambda acc, size: acc.unflatten(-1, (-1, size)),
        lambda acc, size: acc.narrow(-1, 0, size),
        lambda acc, size: acc.roll(size, -1),
    ],
)
def test_a_size_cannot_be_an_argument(function):
    with pytest.raises(tt.EpilogueError, match=r"needs a constant.*closure"):
        tt.matmul(A, B, epilogue=tt.epilogue(function), args=(2,))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


reverse = Reversal.apply


@pytest.mark.parametrize("function", [lambda acc: Reversal.apply(acc), lambda acc: reverse(acc)])
def test_a_function_that_only_changes_the_gradient_is_refused(function):
    with pytest.raises(tt.EpilogueError, match=r"autograd\.Function, whose gradient is lost") as caught:
        tt.matmul(A, B, epilogue=tt.epilogue(function))
    assert f'File "{__file__}"' in str(caught.value)


def test_cross_entropy_names_the_call_to_use():
    with pytest.raises(tt.EpilogueError, match=r"use tt\.linear_cross_entropy"):
        tt.matmul(A, B, epilogue=tt.epilogue(F.cross_entropy), args=(torch.zeros(6, dtype=torch.int64),))


def test_limit_on_a_groups_columns():
    with pytest.raises(tt.EpilogueError, match=r"works across 32769 columns.*32768.*finish outside"):
        tt.copy(torch.ones(1, 32769), epilogue=tt.epilogue(lambda acc: acc.softmax(-1)))


def test_quotes_the_line_inside_a_helper():
    def centred(y):
        mean = y.mean(0, keepdim=True)
        return y - mean

    with pytest.raises(tt.EpilogueError, match="return y - mean"):
        tt.matmul(A, B, epilogue=tt.epilogue(lambda acc: centred(acc.relu())))


def repeating(step, count, then, runs):
    def long(acc, arg):
        runs.append(acc.ndim)
        for _ in range(count):
            acc = step(acc, arg)
        return then(acc)

    return tt.epilogue(long)


@pytest.mark.parametrize(
    ("step", "count", "then", "most_runs"),
    [
        (torch.add, 513, torch.neg, 1),
        (torch.add, 10**9, torch.neg, 1),
        (torch.add, 1500, F.dropout, 2),
        (lambda acc, arg: F.softplus(acc), 100, torch.neg, 1),  # each is several primitives
    ],
)
def test_limit_on_operations(step, count, then, most_runs):
    runs = []
    with pytest.raises(tt.EpilogueError, match="512"):
        tt.matmul(A, B, epilogue=repeating(step, count, then, runs), args=(torch.ones(2),))
    assert len(runs) <= most_runs


def test_an_epilogue_at_the_limit_is_traced_once_and_needs_no_deep_stack():
    runs, x, shift = [], torch.ones(3, 2, requires_grad=True), torch.full((2,), 2**-9, requires_grad=True)
    epilogue, limit = repeating(torch.add, 511, torch.sin, runs), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 300)
    try:
        y = tt.copy(x, epilogue=epilogue, args=(shift,))
        found = torch.autograd.grad(y.sum(), (x, shift))
    finally:
        sys.setrecursionlimit(limit)
    assert len(runs) == 1
    expected = (x.double() + 511 * shift.double()).sin()
    torch.testing.assert_close(y, expected.float())
    torch.testing.assert_close(found, torch.autograd.grad(expected.sum(), (x, shift)), rtol=1e-4, atol=0)


def test_views_and_casts_do_not_count_towards_the_limit():
    epilogue = repeating(lambda acc, arg: acc.float(), 600, lambda acc: acc.flip(-1), [])
    assert tt.copy(torch.arange(2.0)[None], epilogue=epilogue, args=(None,)).tolist() == [[1, 0]]


def test_limits_on_arguments_and_results():
    epilogue = tt.epilogue(lambda acc, *args: [acc + sum(args) * index for index in range(8)])
    assert [y.unique().item() for y in tt.matmul(A, B, epilogue=epilogue, args=[1] * 16)] == list(range(4, 132, 16))
    with pytest.raises(tt.EpilogueError, match="17 arguments; the limit is 16"):
        tt.matmul(A, B, epilogue=epilogue, args=[1] * 17)


def test_a_functions_name_stays_out_of_the_source():
    def function(acc):
        return acc * 2

    function.__name__ = function.__qualname__ = function.__doc__ = 'unusual"""\nname'
    assert "unusual" not in tt.epilogue(function).source()
