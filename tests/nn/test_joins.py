"""A result that a block joins to other features, or cuts in two, is not copied for that."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from tests.nn.families import assert_agree, fused_steps
from tests.nn.test_diffusion import Joining, assert_alike
from tests.nn.test_own_models import WIDTH, Bare, norm, reason, twins
from tests.support import randn


def calls_of(run):
    with profile() as profiler:
        run()
    return {event.name for event in profiler.events()}


JOINS = {
    "last": lambda s, x: torch.cat([x[..., :8].cumsum(-1), F.gelu(norm(x) @ s.a)], -1),
    "between": lambda s, x: torch.cat((x[..., :4], norm(x) @ s.a * x[..., :1], x[..., 4:12]), dim=2).mul_(2),
    "a norm, first": lambda s, x: torch.cat([norm(x @ s.a @ s.b), x[..., :8]], -1),
}


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("name", JOINS)
def test_the_widest_part_is_stored_where_it_is_joined(name):
    ours, theirs = twins(Bare(JOINS[name]))
    for shape in ((2, 9), (3, 1), (2, 10)):
        x = randn(*shape, WIDTH)
        assert_alike(ours, theirs, lambda model: model(x))  # noqa: B023
        assert fused_steps(ours), reason(ours)
    assert "aten::cat" not in calls_of(lambda: ours(x))
    assert ours(x).is_contiguous()


def test_a_join_has_a_second_derivative():
    x, results = randn(2, 3, WIDTH, grad=True), []
    for model in twins(Bare(JOINS["last"])):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [x, model.a]))
    assert_agree(*results)


def cut_in_two(s, joined, words, table):
    y = (norm(joined) @ s.a).tanh()
    return y[:, words:], y[:, :words]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_two_slices_share_one_gradient_and_can_be_changed_in_place():
    ours, theirs = twins(Joining(cut_in_two))
    inputs = randn(2, 4, WIDTH), randn(2, 3, WIDTH), randn(7, WIDTH)
    assert_alike(ours, theirs, lambda model: model(*inputs)[0])
    assert "aten::slice_backward" not in calls_of(lambda: torch.cat(ours(*inputs), 1).sum().backward())

    x, text = ours(*inputs)
    (expected,) = torch.autograd.grad(2 * theirs(*inputs)[0].sum() + theirs(*inputs)[1].sum(), theirs.a)
    assert_agree(torch.autograd.grad(x.mul_(2).sum() + text.sum(), ours.a), [expected])


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["as they were cut", "the other way round"])
def test_the_next_block_joins_the_two_parts_again(order):
    ours, theirs = twins(Joining(cut_in_two))
    x, text, table = randn(2, 4, WIDTH), randn(2, 3, WIDTH), randn(7, WIDTH)

    def twice(model):
        parts = model(x, text, table)
        first, second = model(*(parts[index] for index in order), table)
        return first.sin().sum(1) + second.sum(1)

    assert_alike(ours, theirs, twice)
    parts = ours(x, text, table)
    assert ("aten::cat" in calls_of(lambda: ours(*(parts[index] for index in order), table))) == (order != (0, 1))
