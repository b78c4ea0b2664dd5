"""A function that runs as it is has its helpers fused, where our kernels compute all that they do."""

import sys
from unittest import mock

import pytest
import torch

from tests.nn.test_own_models import WIDTH, Bare, assert_alike, reason, twins
from tests.support import planning_for, randn
from triton_tiles.runtime import execution
from triton_tiles.runtime.compiler import Variant

lengths_seen = []


def unit(x, dim=-1, eps=1e-6):
    return x * torch.rsqrt((x * x).sum(dim=dim, keepdim=True) + eps)


def noting(x):
    if x.shape[2] == 3:  # which no probe has
        lengths_seen.append(3)
    return unit(x)


def by_head(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def normed(x):
    heads = unit(by_head(x).contiguous(), dim=-1, eps=0.5)
    return torch.stack([heads[:, :, token].flatten(1) for token in range(x.shape[1])], 1)


def viewed(x):
    """Its view holds only for the strides that torch gives."""
    y = unit(by_head(x), -1, 2).transpose(1, 2).view(x.shape)
    return torch.stack([y[:, token] for token in range(x.shape[1])], 1)


def compared(x, norm=unit):
    y = unit(x) if norm is unit else x
    return torch.stack([y[:, token] for token in range(x.shape[1])], 1)


def noted(x):
    heads = noting(by_head(x))
    return torch.stack([heads[:, :, token].flatten(1) for token in range(x.shape[1])], 1)


def round_about(step):
    return twins(Bare(lambda s, x: (step((x @ s.a).tanh()) @ s.b).tanh()))


def calls_rsqrt(model, x):
    with torch.autograd.profiler.profile() as profile, mock.patch.object(execution, "interpret"):
        model(x)
    return any(event.name == "aten::rsqrt" for event in profile.function_events)


@pytest.mark.parametrize(("step", "is_fused"), [(normed, True), (viewed, True), (compared, False)])
def test_a_norm_in_a_loop_over_tokens(step, is_fused):
    ours, theirs = round_about(step)
    for length in (5, 2):
        assert_alike(ours, theirs, x := randn(3, length, WIDTH, grad=True))
        assert ours._traces.latest.unfused == (step.__name__,), reason(ours)
    assert calls_rsqrt(ours, x) != is_fused


def test_a_helper_with_an_effect_has_it_once_a_call():
    ours, _ = round_about(noted)
    lengths_seen.clear()
    for length in (5, 3, 3):
        ours(randn(2, length, WIDTH))
    assert lengths_seen == [3, 3]


def test_a_helper_that_is_replaced_takes_effect(monkeypatch):
    ours, theirs = round_about(normed)
    ours(x := randn(2, 5, WIDTH, grad=True))
    monkeypatch.setattr(sys.modules[__name__], "unit", lambda x, dim, eps: x * 2)
    assert_alike(ours, theirs, x)


def test_new_lengths_need_no_new_kernels():
    ours, _ = round_about(normed)

    def variants(length):
        with planning_for("sm_90") as plans:
            ours.cpu()(torch.zeros(4, length, WIDTH, requires_grad=True)).sum().backward()
        return {Variant.of(x) for plan in plans for x in plan.launches if "rsqrt" in x.name}

    assert len(variants(70)) == len(variants(70) | variants(77) | variants(160)) > 0
