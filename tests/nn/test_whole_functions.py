"""A function that cannot be traced is one step between branches."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.nn.families import assert_agree, fused_steps
from tests.nn.test_own_models import WIDTH, Bare, assert_alike, norm, reason, twins
from tests.support import DEVICE, kernels_of, randn, recording
from triton_tiles.fusion.interception import answered_by

calls = []
settings = {"counts": False}


def scan(x, decay=0.5):
    result, state = torch.empty_like(x), x.new_zeros(x.shape[0], x.shape[2])
    for token in range(x.shape[1]):
        result[:, token] = state = state * decay + x[:, token]
    return result, state


def in_chunks(x, length):
    padded = F.pad(x, (0, 0, 0, -length % 4))
    return padded.unflatten(1, (-1, 4)).cumsum(2).flatten(1, 2)[:, :length]


def counting(x):
    if settings["counts"]:
        calls.append(x.shape)
    return scan(x)[0]


def overwriting(x):
    x[:, x.shape[1] // 2 :] = 0
    return x * 2


def set_through_a_reshape(x):
    result = x * 2
    result.reshape(-1, WIDTH)[:, ::2] = 0
    return result


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (x * 4).round() / 4

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def cubed(x):
    return x * x * x + x


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return cubed(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def round_about(middle):
    return lambda s, x: x + middle(s, (norm(x) @ s.a).tanh()) @ s.b


# With the function that becomes a step, if any does.
MIDDLES = {
    "a loop over tokens": (lambda s, y: scan(y, decay=0.25)[0], "scan"),
    "a parameter as an argument": (lambda s, y: scan(y, s.bias.sigmoid())[0], "scan"),
    "padding, by a length that it is given": (lambda s, y: in_chunks(y, y.shape[1]), "in_chunks"),
    "two functions": (lambda s, y: in_chunks(scan(y)[0], y.shape[1]), "in_chunks"),
    "a result without tokens, in the function round it": (lambda s, y: y * scan(y)[1][:, None], "<lambda>"),
    "a gradient of its own": (lambda s, y: Reversed.apply(y), "apply"),
    "a context set up apart": (lambda s, y: Rounded.apply(y), "apply"),
    "a write to its argument": (lambda s, y: overwriting(y.mul(1)) + y, "<lambda>"),
    "a write that no graph holds": (lambda s, y: set_through_a_reshape(y), "set_through_a_reshape"),
    "a tensor's value": (lambda s, y: y if y.sum() > 0 else -y, None),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_a_function_as_a_step(name):
    middle, step = MIDDLES[name]
    ours, theirs = twins(Bare(round_about(middle)))
    for batch, length in ((2, 5), (1, 1)):
        assert_alike(ours, theirs, randn(batch, length, WIDTH, grad=True))
        assert fused_steps(ours) == (step and "norm 1 | 1"), reason(ours)
    assert not step or step in ours._traces.latest.unfused
    assert ours._traces.count == 1


@pytest.mark.parametrize("write", [overwriting, lambda y: overwriting(y.data)], ids=["as it is", "through data"])
def test_a_write_to_an_argument_that_the_block_reads_again_is_no_step(write):
    ours, theirs = twins(Bare(lambda s, x: ((y := x @ s.a).sin() @ s.b) * write(y) + y))
    with torch.no_grad():
        assert_agree([ours(x := randn(2, 3, WIDTH))], [theirs(x)])
    assert not fused_steps(ours)


def test_a_function_that_comes_to_have_an_effect_stops_being_a_step(monkeypatch):
    ours, _ = twins(Bare(round_about(lambda s, y: counting(y))))
    ours(randn(2, 3, WIDTH))
    assert fused_steps(ours), reason(ours)
    monkeypatch.setitem(settings, "counts", True)
    calls.clear()
    ours(randn(2, 3, WIDTH))
    assert calls == [(2, 3, WIDTH)]
    assert not fused_steps(ours)


def test_the_helper_of_an_autograd_function_is_fused_and_its_gradient_stays_its_own():
    kernels = []
    for middle in (lambda s, y: Reversed.apply(y), lambda s, y: StraightThrough.apply(y)):
        ours, theirs = twins(Bare(round_about(middle)))
        with recording() as plans:
            assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
        assert fused_steps(ours), reason(ours)
        kernels.append(len(kernels_of(plans)))
    assert kernels[1] == kernels[0] + 1


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        return F.glu(self.layer(x)).cumsum(1) / x.shape[1] ** 0.5


def test_a_child_as_a_step():
    block = Bare(round_about(lambda s, y: s.child(y)))
    block.child = Averaging()
    ours, theirs = twins(block)
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert ours._traces.latest.unfused == ("Averaging.forward",)
    assert "computes with a size" in reason(ours.child)


class Counted(Reversed):
    @staticmethod
    def forward(ctx, x):
        calls.append(x.shape)
        return x * 2


@pytest.mark.parametrize(
    ("middle", "words"),
    [(Counted.apply, "calls Counted, an autograd.Function"), (lambda y: counting(y.mT).mT, "Move that")],
)
def test_the_reason_has_the_users_line(middle, words, monkeypatch):
    monkeypatch.setitem(settings, "counts", True)
    ours, _ = twins(Bare(round_about(lambda s, y: middle(y))))
    ours(randn(2, 3, WIDTH))
    assert words in reason(ours)
    assert f"{__file__}:" in reason(ours)


def cut_if_short(x):
    return x[:, : 1 if x.shape[1] // 4 == 0 else None] * 2


def widened_if_short(x):
    return x.double() if x.shape[1] // 4 == 0 else x * 2


@pytest.mark.parametrize("function", [cut_if_short, widened_if_short])
def test_a_result_unlike_the_probes_sends_the_call_to_the_blocks_own_forward(function):
    def body(s, x):
        y = function((x @ s.a).tanh())
        return (y.float() @ s.b).sin() * y.shape[1] if y.dtype == x.dtype else y

    ours, theirs = twins(Bare(body))
    for length, fuses in ((5, True), (3, False), (4, True)):
        x = randn(2, length, WIDTH, grad=True)
        found, expected = checkpoint(ours, x, use_reentrant=False), theirs(x)
        assert found.dtype == expected.dtype
        assert_agree(*((y, *torch.autograd.grad(y.sum(), x)) for y in (found, expected)))
        assert bool(fused_steps(ours)) == fuses, reason(ours)


def doubling(x):
    return (x.mul_(2) if x.shape[1] // 4 == 0 else x).cumsum(1)


def giving_back(x):
    return x if x.shape[1] // 4 == 0 else x.cumsum(1)


def write_after_a_step(s, x):
    y = (x @ s.a) * 2
    return giving_back(y) * y.add_(1)


def convolved(s, x):
    return F.conv1d(x.mT, s.stacked[0, :, None, :3], padding=1, groups=WIDTH)


UNPROBED = {
    "an epilogue's argument": lambda s, x: (x @ s.b + (y := (x @ s.a).tanh())) * doubling(y),
    "the block's argument": lambda s, x: (x @ s.b).tanh() * doubling(x),
    "what two layers read": lambda s, x: (x @ s.a).tanh() + doubling(x) + (x @ s.b).tanh(),
    "a convolution's input": lambda s, x: convolved(s, x).tanh() * doubling(x).mT,
    "with other strides than in the trace": lambda s, x: ((doubling(y := x * 2) + y) @ s.a).tanh(),
    "given back, and then written": write_after_a_step,
}


@pytest.mark.parametrize("name", UNPROBED)
def test_a_write_that_the_probe_did_not_see(name):
    ours, theirs = twins(Bare(UNPROBED[name]))
    for length in (4, 3):
        x = randn(length, 2, WIDTH).transpose(0, 1)
        with torch.inference_mode():
            assert_agree(*([model(y := x.clone()), y] for model in (ours, theirs)))
    assert (reason(ours) is None) == (UNPROBED[name] is not write_after_a_step), reason(ours)


class Growing(Bare):
    def __init__(self, is_long):
        super().__init__(lambda s, x: (s.mix((x @ s.a).tanh()) @ s.b) * s.scale)
        self.is_long, self.scale = is_long, nn.Buffer(torch.ones(WIDTH))

    def mix(self, x):
        if self.is_long(x.shape[1]):
            self.scale = self.scale * 2
        return scan(x)[0]


def test_a_function_that_sets_an_attribute_at_some_lengths_is_no_step_at_those():
    ours, theirs = twins(Growing(lambda length: length < 4))
    for length in (5, 3, 5):
        assert_alike(ours, theirs, randn(2, length, WIDTH, grad=True))
        assert bool(fused_steps(ours)) == (length == 5)


def is_short(length):
    return length // 4 == 0


def test_a_step_that_sets_what_the_block_reads_has_its_effect_once():
    ours, theirs = twins(Growing(is_short))
    for length in (5, 3, 3, 5):
        assert_alike(ours, theirs, randn(2, length, WIDTH, grad=True))
        assert torch.equal(ours.scale, theirs.scale)
        assert bool(fused_steps(ours)) == (length == 5)


class Extending(Bare):
    """It has a table of another size, and a flag that its `forward` does not read, once a sequence has been short."""

    def __init__(self, also=lambda s: True):
        super().__init__(Extending.mixed_and_stored)
        self.also, self.table, self.seen = also, torch.ones(1, device=DEVICE), {"lengths": []}

    def forward(self, x, stored):
        return self.body(self, x, stored)

    def mixed_and_stored(self, x, stored):
        y = (self.mix((x @ self.a).tanh()) @ self.b) * self.table
        stored["y"] = y + stored["y"] if "y" in stored else y
        return y

    def mix(self, x):
        if is_short(x.shape[1]):
            self.extend(x.shape[1])
        return scan(x)[0]

    def extend(self, length):
        if not self.seen["lengths"] and self.also(self):
            self.table = torch.arange(WIDTH, device=DEVICE)
        self.seen["lengths"].append(length)


def test_all_that_a_step_has_set_is_taken_back_before_later_calls_have_effects():
    results = []
    x, y = randn(2, 5, WIDTH), randn(2, 3, WIDTH)
    for model in twins(Extending()):
        model(x, {})
        assert type(model) is Extending or fused_steps(model), reason(model)
        results.append([model(y, stored := {}), stored["y"], model(x, {})])
        assert model.seen == {"lengths": [3]}
    assert_agree(*results)


@pytest.mark.parametrize(
    ("also", "why"),
    [
        (lambda s: s.a.detach().mul_(2) is not None, "has also written to a tensor"),
        (lambda s: not setattr(Extending, "mix", lambda s, x: x), "a global's or a class's"),
        (lambda s: calls.append(1) or len(calls) == 1, "does not set it when it is called again"),
    ],
)
def test_what_cannot_be_taken_back_raises(also, why, monkeypatch):
    monkeypatch.setattr(Extending, "mix", Extending.mix)
    calls.clear()
    ours, _ = twins(Extending(also))
    ours(randn(2, 5, WIDTH), {})
    with pytest.raises(RuntimeError, match=why):
        ours(randn(2, 3, WIDTH), {})


def failing_if_short(x):
    if x.shape[1] // 4 == 0:
        calls.append(x.shape)
        raise torch.OutOfMemoryError
    return x * 2


def test_running_out_of_memory_in_a_step_does_not_start_the_block_again():
    ours, _ = twins(Bare(round_about(lambda s, y: failing_if_short(y))))
    calls.clear()
    with pytest.raises(torch.OutOfMemoryError):
        ours(randn(2, 3, WIDTH))
    assert calls == [(2, 3, WIDTH)]


def test_ones_own_attention_function_never_runs_twice():
    attentions = pytest.importorskip("transformers").AttentionInterface()
    attentions["noting"] = lambda module, q, k, v, mask: (calls.append("attention") or v.transpose(1, 2) * 2, None)

    def body(s, x):
        heads = (x @ s.a).tanh().unflatten(-1, (2, -1)).transpose(1, 2)
        return cut_if_short(attentions["noting"](s, heads, heads, heads, None)[0].flatten(2)) @ s.b

    ours, theirs = twins(Bare(body))
    calls.clear()
    found = ours(x := randn(2, 3, WIDTH))
    assert calls == ["attention"]
    assert_agree([found], [theirs(x)])


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_join_of_one_result_is_copied_only_for_the_caller(is_returned):
    def body(s, x):
        joined = torch.cat([scan((x @ s.a).tanh())[0]], dim=1)
        return joined if is_returned else (joined @ s.b).tanh()

    ours, theirs = twins(Bare(body))
    assert_alike(ours, theirs, randn(2, 3, WIDTH, grad=True))
    assert ("cat" in ours._traces.latest.unfused) == is_returned


def test_only_this_threads_calls_are_answered_and_only_for_a_while():
    offset, results = 10, []

    def function(x, y=2, *, z=3):
        return x + y + z + offset

    with answered_by(lambda *args, **kwargs: (args, kwargs), function):
        assert function(1, z=0) == ((1,), {"z": 0})
        thread = threading.Thread(target=lambda: results.append(function(1)))
        thread.start()
        thread.join()
    assert [*results, function(1)] == [16, 16]
