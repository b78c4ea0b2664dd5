"""Arithmetic that is no product's epilogue becomes a kernel of its own, or joins the epilogue that reads it."""

import pytest
import torch
import torch.nn.functional as F

from tests.nn.families import assert_train_alike, fused_steps
from tests.nn.families import twins as family_twins
from tests.nn.test_own_models import WIDTH, Bare, assert_alike, norm, twins
from tests.support import kernels_of, randn, recording


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def across_tokens(x):
    return x.cumsum(1)


def parts_of_each_head(s, x):
    first, second = heads(norm(x) @ s.a).chunk(2, -1)
    turned = torch.cat([-first[..., 2:4], first[..., :2], first[..., 4:]], -1) * 2
    return across_tokens(turned) + across_tokens(second)


def router(s, x):
    scores = across_tokens((x @ s.a).tanh()).sigmoid() + s.bias
    return (scores * 2).topk(2).values


# With the branches that each comes to, and the calls that stay torch's.
CASES = {
    "parts of each head": (parts_of_each_head, "norm 1 | norm", ("cumsum", "add")),
    "a gate": (lambda s, x: across_tokens(x).sigmoid() * across_tokens(x @ s.a), "norm", ("cumsum", "matmul")),
    "one call": (lambda s, x: across_tokens((x @ s.a).tanh()).sin(), "1", ("cumsum", "sin")),
    "a function of an argument": (lambda s, x: (x @ s.a) * (1 + F.silu(across_tokens(x))), "1", ("cumsum",)),
    "one that no epilogue has": (lambda s, x: (x @ s.a) * across_tokens(x).i0(), "1", ("cumsum", "i0")),
    "a norm's gate": (lambda s, x: norm(across_tokens(x)) * F.silu(x), "norm", ("cumsum",)),
}


@pytest.mark.parametrize("name", CASES)
def test_what_fuses(name):
    body, steps, unfused = CASES[name]
    ours, theirs = twins(Bare(body))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert (fused_steps(ours), ours._traces.latest.unfused) == (steps, unfused)


def test_a_routers_scores_stay_torchs():
    ours, _ = twins(Bare(lambda s, x: (router(s, x), norm(x))))
    ours(randn(2, 3, WIDTH))
    assert {"sigmoid", "add", "mul"} <= set(ours._traces.latest.unfused)


@pytest.mark.parametrize(
    "body",
    [lambda s, x: (across_tokens((x + 1).relu()) @ s.a).tanh(), lambda s, x: (across_tokens(x) @ s.a) * (x + 1)],
    ids=["alone", "in an epilogue"],
)
def test_an_argument_that_torch_would_not_save_may_be_overwritten(body):
    gradients = []
    for model in twins(Bare(body)):
        torch.manual_seed(0)
        x = randn(2, 3, WIDTH, grad=True).clone()
        x += model(x)
        gradients += torch.autograd.grad(x.square().sum(), model.a)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_rotation_of_latent_attention():
    ours, theirs = family_twins("deepseek_v3", first_k_dense_replace=1)
    assert_train_alike(ours, theirs)
    assert not {"mul", "neg", "add", "sub"} & set(ours.model.layers[0]._traces.latest.unfused)


class Rotating(Bare):
    def forward(self, x, turns):
        pairs = torch.view_as_complex((x @ self.a).float().reshape(*x.shape[:-1], 2, -1, 2))
        return torch.view_as_real(self.body(pairs, turns[None, :, None])).flatten(3).type_as(x)


@pytest.mark.parametrize("multiply", [lambda x, y: x * y, lambda x, y: y * x], ids=["on the right", "on the left"])
def test_a_rotation_by_complex_numbers_is_an_epilogue(multiply):
    ours, theirs = twins(Rotating(multiply))
    x, turns = randn(2, 3, WIDTH, grad=True), torch.view_as_complex(randn(3, WIDTH // 4, 2))
    for table in (turns, turns.conj()):
        assert_alike(ours, theirs, x, table)
    assert fused_steps(ours) == "1"
    assert "mul" not in ours._traces.latest.unfused


@pytest.mark.parametrize("combine", [lambda x, z: norm(x) * F.silu(z), lambda x, z: norm(x + z)], ids=["gate", "sum"])
def test_the_gradient_of_a_norms_second_tensor_is_stored_directly(combine):
    ours, theirs = twins(Bare(lambda s, x: combine(across_tokens(x), across_tokens(x.flip(-1)))))
    with recording() as plans:
        assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert len(kernels_of(plans)) == 2
