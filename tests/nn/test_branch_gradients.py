"""A fused block gives gradients where torch does, and saves no more than its backward pass reads."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_tiles as tt
from tests.nn.families import assert_agree, branches_behind, fused_steps, with_lora
from tests.support import DEVICE, kernels_of, planning_for, randn, recording

WIDTH = 16


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm, self.packed = function, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gain = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("buffer", torch.randn(WIDTH))

    def mlp(self, x):
        return self.b(F.gelu(self.a(x)))

    def forward(self, x, *others):
        return self.function(self, x, *others)


def twins(function, frozen=()):
    theirs = Block(function).to(DEVICE)
    for name in frozen:
        getattr(theirs, name).requires_grad_(False)
    return tt.nn.convert(copy.deepcopy(theirs)), theirs


def assert_same_gradients(ours, theirs, run):
    """`run(model, x)` gives a loss. The same tensors get None, and the others agree."""
    x, found = randn(2, 3, WIDTH, grad=True), []
    for model in (ours, theirs):
        loss = run(model, x)
        assert model is theirs or fused_steps(model) or branches_behind(loss)
        trained = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        found.append(torch.autograd.grad(loss, trained, allow_unused=True))
    assert [gradient is None for gradient in found[0]] == [gradient is None for gradient in found[1]]
    assert_agree(*([gradient for gradient in each if gradient is not None] for each in found))


CUT_OFF = {
    "a detached factor": lambda self, x: self.a(x).detach() * self.b(x),
    "a comparison": lambda self, x: (self.a(x) > 0) * self.b(x),
    "a sign, which has zeros": lambda self, x: self.a(x).sign() * self.b(x),
    "a detached argument": lambda self, x: self.mlp(x) * self.gain.detach(),
    "all before an argument": lambda self, x: self.mlp(self.norm(x)).detach() * self.gain,
    "all before a layer": lambda self, x: self.b(self.a(self.norm(x)).relu().detach()),
    "all but a residual": lambda self, x: self.mlp(self.norm(x)).detach() + x,
    "half a packed layer": lambda self, x: (h := self.packed(x).chunk(2, -1))[0].detach() * h[1],
}


@pytest.mark.parametrize("name", CUT_OFF)
def test_what_no_gradient_reaches_gets_none(name):
    assert_same_gradients(*twins(CUT_OFF[name]), lambda model, x: model(x).square().sum())


def two_of_three(q, k, v):
    return q.cumsum(1) * k.cumsum(1).detach() * v.cumsum(1)


UNUSED = {
    "a layer": lambda self, x: two_of_three(self.a(x).tanh(), self.b(x).relu(), self.c(x)),
    "part of a layer": lambda self, x: two_of_three(*self.packed(x).chunk(3, -1)),
}


@pytest.mark.parametrize("name", UNUSED)
def test_a_result_that_gets_no_gradient(name):
    assert_same_gradients(*twins(UNUSED[name]), lambda model, x: model(x).square().sum())


@pytest.mark.parametrize(("frozen", "expected"), [(("a", "b"), False), (("a",), True)])
def test_a_result_requires_grad_as_in_torch(frozen, expected):
    ours, theirs = twins(lambda self, x: self.b(self.a(x).relu()) * self.gain.detach(), frozen)
    x = randn(2, 3, WIDTH)
    assert ours(x).requires_grad == theirs(x).requires_grad == expected


OVERWRITTEN = {
    "a residual": (lambda self, x: self.mlp(x * 2) + x, ()),
    "a residual under a norm": (lambda self, x: self.norm(self.mlp(x * 2) + x), ()),
    "a residual between layers": (lambda self, x: self.b(self.a(x * 2).tanh() + x), ()),
    "the input of frozen layers": (lambda self, x: self.mlp(x) + x, ("a", "b")),
    "the input of a frozen ReLU": (lambda self, x: self.c(self.b(self.a(x).relu()).tanh()), ("a", "b")),
    "the input of a frozen layer": (lambda self, x: self.mlp(x), ("a",)),
    "a buffer at the end": (lambda self, x: self.mlp(x * 2) + self.buffer, ()),
    "a buffer under an activation": (lambda self, x: self.b(F.gelu(self.a(x * 2) + self.buffer)), ()),
}


def overwriting(model, x):
    x = x.clone()
    x += model(x)
    model.buffer += 1
    return x.square().sum()


@pytest.mark.parametrize("name", OVERWRITTEN)
def test_what_torch_does_not_save_may_be_overwritten(name):
    assert_same_gradients(*twins(*OVERWRITTEN[name]), overwriting)


@pytest.mark.parametrize("name", OVERWRITTEN)
def test_second_derivatives_do_without_it_too(name):
    def penalty(model, x):
        (gradient,) = torch.autograd.grad(overwriting(model, x), x, create_graph=True)
        return gradient.square().sum()

    assert_same_gradients(*twins(*OVERWRITTEN[name]), penalty)


def test_an_inference_tensor_as_a_residual():
    with torch.inference_mode():
        residual = randn(2, 3, WIDTH)
    ours, theirs = twins(lambda self, x, residual: self.mlp(x) + residual)
    assert_same_gradients(ours, theirs, lambda model, x: model(x, residual).square().sum())


def test_a_parameter_may_change_before_the_backward_pass_unless_that_reads_it():
    def changing(*names):
        def loss(model, x):
            total = model(x.detach()).square().sum()
            with torch.no_grad():
                for name in names:
                    model.get_parameter(name).mul_(2)
            return total

        return loss

    ours, theirs = twins(Block.mlp)
    assert_same_gradients(ours, theirs, changing("a.weight", "a.bias", "b.bias"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        changing("b.weight")(ours, randn(2, 3, WIDTH)).backward()


def saved_shapes(model, x):
    """Of the tensors with rows that hold memory."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        assert branches_behind(model(x))
    return sorted((y.shape[-1], y.dtype.itemsize) for y in saved if y.shape[:-1].numel() == 6 and all(y.stride()))


def test_only_what_is_read_is_saved():
    x = randn(2, 3, WIDTH, grad=True)
    assert saved_shapes(twins(lambda self, x: self.a(x) + x.sin(), ("a",))[0], x) == [(WIDTH, 4)]  # for the sine
    assert saved_shapes(twins(Block.mlp, ("a", "b"))[0], x) == [(WIDTH, 4)]  # the pre-activation
    with torch.autocast(DEVICE, torch.bfloat16):
        assert saved_shapes(twins(Block.mlp)[0], x) == [(WIDTH, 2)] * 3  # the input's cast, the slope and the result


def test_adapters_on_an_input_that_needs_no_gradient():
    theirs = with_lora(Block(Block.mlp).to(DEVICE), target_modules=["a", "b"])
    assert_same_gradients(tt.nn.convert(copy.deepcopy(theirs)), theirs, lambda model, x: model(x.detach()).sum())


def three(self, x):
    return self.a(x).tanh().cumsum(1) * self.b(x).cumsum(1) * self.c(x).relu().cumsum(1)


ADAPTED = {
    "all three": (three, {"target_modules": ["a", "b", "c"]}),
    "the outer two": (three, {"target_modules": ["a", "c"]}),
    "of two ranks": (three, {"target_modules": ["a", "b", "c"], "rank_pattern": {"b": 2}}),
    "one without a gradient": (UNUSED["a layer"], {"target_modules": ["a", "b", "c"]}),
    "a gate": (lambda self, x: self.c(self.b(x).tanh() * self.a(x)), {"target_modules": ["a", "b", "c"]}),
}


@pytest.mark.parametrize("name", ADAPTED)
@pytest.mark.parametrize("order", [1, 2])
def test_adapters_of_layers_that_share_an_input(name, order):
    function, options = ADAPTED[name]
    theirs = with_lora(Block(function).to(DEVICE), **options)

    def loss(model, x):
        total = model(x).square().sum()
        return total if order == 1 else torch.autograd.grad(total, x, create_graph=True)[0].square().sum()

    assert_same_gradients(tt.nn.convert(copy.deepcopy(theirs)), theirs, loss)


def test_adapters_that_share_an_input_share_their_launches():
    def launches(*names):
        model = tt.nn.convert(with_lora(Block(three).to(DEVICE, torch.bfloat16), target_modules=names, r=8))
        x = torch.empty(4, 64, WIDTH, dtype=torch.bfloat16, requires_grad=True)
        with planning_for("sm_90") as plans, torch.autocast("cpu", torch.bfloat16):
            model.cpu()(x).sum().backward()
        return len(kernels_of(plans))

    assert launches("a", "b", "c") == launches("a") + 1  # which copies the gradients of `up` apart


def with_heads_apart(self, x, turns):
    q, k, v = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in (self.a, self.b, self.c))
    q, k = (y * turns.unsqueeze(1) + torch.cat([-y[..., 4:], y[..., :4]], -1) for y in (q, k))
    return (q @ k.mT).sigmoid() @ v


def test_queries_keys_and_values_share_launches():
    """The products give gradients whose heads lie apart, and that takes no copy."""
    (ours, theirs), turns = twins(with_heads_apart), randn(2, 3, 8)
    with recording() as plans:
        assert_same_gradients(ours, theirs, lambda model, x: model(x, turns).square().sum())
    others = [name for name in kernels_of(plans) if not name.endswith("_gemm")]
    assert kernels_of(plans).index("pointwise_each") == 1  # after one product for all three
    assert others == ["pointwise_each", "pointwise_each", "finish_reduction"]  # which ends the biases' sums
