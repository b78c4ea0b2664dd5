"""A block is fused only if its trace does what the real `forward` does, and tracing leaves no mark."""

import copy
import enum
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import triton_tiles as tt
from tests.nn.families import assert_agree, branches_behind, fused_steps
from tests.support import DEVICE, randn, recording

WIDTH = 16


class Block(nn.Module):
    """Its `forward` is `body(self, x, *args)`."""

    K = 2.0

    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU()
        self.w = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("buf", torch.full((WIDTH,), 3.0))
        self.register_buffer("short", torch.ones(4, 1))
        self.register_buffer("long", torch.ones(1100, 1))
        self.body, self.number, self.calls, self.log, self.options = body, 0.0, 0, [], {}
        self.scale = functools.partial(torch.mul, other=2.0)

    def mlp(self, x):
        return self.b(F.gelu(self.a(x)))

    @functools.cached_property
    def table(self):
        return torch.arange(WIDTH, device=self.w.device).cos()

    @property
    def counted(self):
        self.calls += 1
        return self.calls

    def forward(self, x, *args):
        return self.body(self, x, *args)


def twins(body):
    theirs = Block(body).to(DEVICE)
    return tt.nn.convert(copy.deepcopy(theirs)), theirs


def rows(length=3):
    return randn(2, length, WIDTH)


@torch.no_grad()
def assert_alike(ours, theirs, *args):
    args = args or (rows(),)
    assert_agree([ours(*args)], [theirs(*args)])


def reason(block):
    return block._traces.latest.reason


def scaled_by(question):
    return lambda self, x, *args: self.mlp(x) * question(self, x, *args)


def either(question):
    return lambda self, x, *args: self.mlp(x) * (2.0 if question(self, x, *args) else 0.5)


def first_of_buffer(self, x):
    try:
        return float(self.buf[0])
    except Exception:
        return 1.0


def first_of_buffer_whatever_happens(self, x):
    try:
        return self.buf.tolist()[0]
    except BaseException:
        return 1.0


QUESTIONS = {
    "is it a parameter": either(lambda self, x: isinstance(self.w, nn.Parameter)),
    "is a buffer a parameter": either(lambda self, x: isinstance(self.buf, nn.Parameter)),
    "a parameter's type": either(lambda self, x: type(self.w) is nn.Parameter),
    "an input's type": either(lambda self, x: type(x) is torch.Tensor),
    "a shape's type": either(lambda self, x: isinstance(x.shape[:-1], torch.Size)),
    "is a module callable": either(lambda self, x: callable(self.act) and not callable(self.options)),
    "a buffer's value, or else 1": scaled_by(first_of_buffer),
    "a buffer's value, whatever happens": scaled_by(first_of_buffer_whatever_happens),
    "a module's text": either(lambda self, x: "ReLU" in str(self.act)),
    "a formatted module": either(lambda self, x: "ReLU" in f"{self.act}"),
    "a formatted length": either(lambda self, x: f"{x.shape[1]}" == "3"),
    "a short table's slice": scaled_by(lambda self, x: self.short[: x.shape[1]].shape[0]),
    "a tuple's slice": scaled_by(lambda self, x: sum((1.0, 2.0, 3.0, 4.0)[: x.shape[1]])),
    "a range of the length": scaled_by(lambda self, x: len(range(x.shape[1]))),
    "a list as long as the input": scaled_by(lambda self, x: len([0] * x.shape[1])),
    "the input's strides": either(lambda self, x: x.stride(0) == 3 * WIDTH),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_gets_the_real_answer(name):
    """At first the length is one that the stand-in's could pass for."""
    ours, theirs = twins(QUESTIONS[name])
    for length in (5, 3):
        assert_alike(ours, theirs, rows(length))


def test_a_slice_of_a_table_is_fused_only_while_the_table_is_long_enough():
    ours, theirs = twins(scaled_by(lambda self, x: self.long[: x.shape[0]].shape[0]))
    assert_alike(ours, theirs, randn(3, WIDTH))
    assert fused_steps(ours)
    assert_alike(ours, theirs, randn(1101, WIDTH))


def tie(block):
    block.b.weight = block.a.weight


def make_buffer_a_parameter(block):
    block.buf = nn.Parameter(block.buf)


def in_defaults(x, k=2.0):
    return x * k


class Mode(enum.Enum):
    SCALED = 1

    @property
    def factor(self):
        return Block.K


class Defaults:
    factor = 2.0


class Settings(Defaults):
    unused = None


def exchange_members(_, patch):
    patch.delattr(Settings, "unused", raising=False)
    patch.setattr(Settings, "factor", 3.0)


CHANGES = {
    "what an enum's property reads": (
        scaled_by(lambda self, x: Mode.SCALED.factor * Mode.SCALED.value),
        lambda _, patch: patch.setattr(Block, "K", 3.0),
    ),
    "a class that loses one member and gains another": (scaled_by(lambda self, x: Settings.factor), exchange_members),
    "a parameter's attribute": (
        scaled_by(lambda self, x: getattr(self.w, "mult", 1.0)),
        lambda block, patch: patch.setattr(block.w, "mult", 3.0, raising=False),
    ),
    "a tie": (either(lambda self, x: self.a.weight is self.b.weight), lambda block, _: tie(block)),
    "a buffer's type": (
        either(lambda self, x: isinstance(self.buf, nn.Parameter)),
        lambda block, _: make_buffer_a_parameter(block),
    ),
    "a class's attribute": (
        scaled_by(lambda self, x: self.__class__.K),
        lambda _, patch: patch.setattr(Block, "K", 3.0),
    ),
    "an attribute that hides the class's": (scaled_by(lambda self, x: self.K), lambda block, _: setattr(block, "K", 3)),
    "a property that hides an attribute": (
        scaled_by(lambda self, x: self.number + 1),
        lambda _, patch: patch.setattr(Block, "number", property(lambda _: 3.0), raising=False),
    ),
    "a partial's keyword": (
        lambda self, x: self.scale(self.mlp(x)),
        lambda block, _: block.scale.keywords.update(other=3.0),
    ),
    "a function's default": (
        lambda self, x: in_defaults(self.mlp(x)),
        lambda _, patch: patch.setattr(in_defaults, "__defaults__", (3.0,)),
    ),
    "the sign of zero": (
        lambda self, x: self.mlp(x) * (1 / (self.buf * self.number)).sign(),
        lambda block, _: setattr(block, "number", -0.0),
    ),
    "an item of a dictionary": (
        scaled_by(lambda self, x: self.options.get("k", 1.0)),
        lambda block, _: block.options.update(k=3.0),
    ),
    "a list's length": (scaled_by(lambda self, x: 1 + sum(self.log)), lambda block, _: block.log.append(2.0)),
    "a method of tensors": (
        lambda self, x: self.mlp(x).tanh(),
        lambda _, patch: patch.setattr(torch.Tensor, "tanh", lambda x: x.sigmoid(), raising=False),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_changes_after_the_first_call_takes_effect(name, monkeypatch):
    body, change = CHANGES[name]
    (ours, theirs), x = twins(body), rows()
    assert_alike(ours, theirs, x)
    before = theirs(x)
    for block in (ours, theirs):
        change(block, monkeypatch)
    assert not torch.allclose(theirs(x), before)
    assert_alike(ours, theirs, x)
    assert fused_steps(ours), reason(ours)


def test_the_sign_of_a_zero_in_a_list():
    ours, theirs = twins(lambda self, x: self.mlp(x) * (1 / (self.buf * self.log[0])).sign())
    for zero in (0.0, -0.0):
        ours.log[:] = theirs.log[:] = [zero]
        assert_alike(ours, theirs)


def test_the_default_dtype():
    ours, theirs = twins(lambda self, x: self.mlp(x) + torch.ones(WIDTH, device=x.device))
    x = rows()
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert ours(x).dtype == theirs(x).dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_attribute_that_a_later_input_has():
    (ours, theirs), x = twins(scaled_by(lambda self, x: getattr(x, "mult", 1.0))), rows()
    assert_alike(ours, theirs, x)
    x.mult = 3.0
    assert_alike(ours, theirs, x)


def test_an_attribute_set_on_the_result():
    def body(self, x):
        y = self.mlp(x)
        y.tag = "hidden"
        return y

    assert twins(body)[0](rows()).tag == "hidden"


def test_one_list_given_twice():
    ours, theirs = twins(either(lambda self, x, p, q: p is q))
    p = [1]
    for q in ([1], p, [1]):
        assert_alike(ours, theirs, rows(), p, q)
        assert fused_steps(ours)


def matched_option(self, x, _):
    match self.options:
        case {"k": k}:
            return k
    return 1.0


def matched_argument(self, x, given):
    match given:
        case [k]:
            return k
    return 1.0


@pytest.mark.parametrize("factor", [matched_option, matched_argument])
def test_a_pattern_that_matches_only_later(factor):
    ours, theirs = twins(scaled_by(factor))
    assert_alike(ours, theirs, rows(), [])
    ours.options["k"] = theirs.options["k"] = 3.0
    assert_alike(ours, theirs, rows(), [3.0])


def test_a_modules_list_is_returned_itself():
    ours, _ = twins(lambda self, x: (self.mlp(x), self.log))
    assert ours(rows())[1] is ours.log


UNSET = object()


def test_a_sentinel_that_is_given_later():
    ours, theirs = twins(either(lambda self, x, option: option is UNSET))
    for option in (object(), UNSET):
        assert_alike(ours, theirs, rows(), option)


def test_a_cached_property_holds_a_real_tensor_and_is_then_fused():
    ours, theirs = twins(scaled_by(lambda self, x: self.table))
    for _ in range(2):
        assert_alike(ours, theirs)
        assert type(ours.table) is torch.Tensor
    assert fused_steps(ours)


def test_a_property_with_a_side_effect_runs_once_for_each_call():
    ours, theirs = twins(scaled_by(lambda self, x: self.counted))
    for count in (1, 2):
        assert_alike(ours, theirs)
        assert ours.calls == count
    assert reason(ours).startswith("its forward sets the attribute calls, at ")


def misleading(self):
    """True only for the real module, as a stand-in's methods are written in Python."""
    return self.options is not None and not hasattr(self.options.get, "__func__")


def logging_body(self, x):
    y = self.mlp(x)
    if misleading(self):
        self.calls += 1
        self.log.append(y)
    return y


DISAGREEMENTS = {
    "gives mul other values than the trace": either(lambda self, x: misleading(self)),
    "calls tanh where the trace calls relu": lambda self, x: self.mlp(x.tanh() if misleading(self) else x.relu()),
    "calls neg where the trace returns": lambda self, x: -self.mlp(x) if misleading(self) else self.mlp(x),
    "returns where the trace calls neg": lambda self, x: self.mlp(x) if misleading(self) else -self.mlp(x),
    "gives a layer other values than the trace": lambda self, x: (self.a if misleading(self) else self.b)(
        self.mlp(x).relu()
    ),
    "returns other values than the trace": lambda self, x: (self.mlp(x), x)[misleading(self)],
    "changes a module or an argument, which the trace did not": logging_body,
}


@pytest.mark.parametrize("how", DISAGREEMENTS)
def test_a_disagreement_leaves_the_block_unfused_and_says_so(how):
    ours, theirs = twins(DISAGREEMENTS[how])
    names = [list(vars(module)) for module in ours.children()]
    assert_alike(ours, theirs)
    assert reason(ours).startswith(f"its real forward {how}")
    assert [list(vars(module)) for module in ours.children()] == names
    assert (ours.calls, len(ours.log)) == (theirs.calls, len(theirs.log))
    torch.testing.assert_close(ours.log, theirs.log)


def test_a_layer_that_shares_a_trace_is_confirmed_too():
    first, _ = twins(either(lambda self, x: misleading(self)))
    first.options = None
    first(rows())
    assert fused_steps(first)
    assert_alike(*twins(first.body))


def test_the_first_call_launches_and_gives_what_the_second_does():
    (ours, _), x, runs = twins(lambda self, x: F.dropout(self.mlp(x), 0.5) + torch.rand_like(x)), rows(), []
    for _ in range(2):
        torch.manual_seed(0)
        with recording() as plans:
            runs.append((ours(x), len(plans)))
    assert branches_behind(runs[0][0]) == 1
    assert torch.equal(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "factor", [lambda self: 2.0, lambda self: self.table, misleading], ids=["fused", "filling a cache", "disagreeing"]
)
def test_the_first_call_is_recomputed_as_it_ran(factor, reentrant):
    ours, _ = twins(lambda self, x: F.dropout(self.mlp(x), 0.5) * (factor(self) + 1))
    y = checkpoint(ours, randn(1, WIDTH, grad=True), use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(ours.b.bias.grad != 0, y[0] != 0)


@pytest.mark.parametrize(
    "factor", [lambda self: 2.0, lambda self: self.counted, misleading], ids=["fused", "refused", "disagreeing"]
)
def test_the_first_call_holds_on_to_nothing(factor):
    (ours, _), x = twins(lambda self, x: self.mlp(x) * (factor(self) + 1)), rows()
    references = [weakref.ref(each) for each in (x, ours.w)]
    gc.disable()
    try:
        with torch.no_grad():
            ours(x)
        del ours, x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("source", [lambda self, x: x, lambda self, x: self.buf], ids=["the input", "a buffer"])
def test_a_copy_is_changed_and_not_its_source(source):
    ours, theirs = twins(lambda self, x: self.mlp(x + source(self, x).to(torch.float32, copy=True).mul_(2)))
    x = rows()
    before = x.clone()
    assert_alike(ours, theirs, x)
    assert fused_steps(ours)
    assert torch.equal(x, before)
    assert torch.equal(ours.buf, theirs.buf)


def test_what_is_returned_keeps_its_form():
    ours, _ = twins(lambda self, x: (self.mlp(x), x.contiguous(), x[..., None].contiguous(), x[..., None], x.shape))
    x = randn(3, 2, WIDTH).transpose(0, 1)
    _, whole, part, view, shape = ours(x)
    assert fused_steps(ours)
    assert whole.is_contiguous()
    assert part.is_contiguous()
    assert torch.equal(whole, x)
    assert view.data_ptr() == x.data_ptr()
    assert type(shape) is torch.Size
    assert shape == x.shape


def test_a_call_with_no_rows_says_so():
    ours, theirs = twins(Block.mlp)
    assert_alike(ours, theirs, randn(WIDTH))
    assert reason(ours).startswith("its first argument is not a tensor with rows")


class Derived(Block):
    def __init__(self):
        super().__init__(Block.mlp)
        self.parts = nn.ModuleDict({"mlp": tt.nn.GatedMLP(WIDTH, WIDTH)})

    def forward(self, x):
        for _ in range(2):
            x = x + tt.epilogues.silu(super().forward(x))
        return self.parts["mlp"](x)


def test_loops_base_classes_epilogues_and_our_own_mlps_are_traced_through():
    theirs = Derived().to(DEVICE)
    ours = tt.nn.convert(copy.deepcopy(theirs))
    assert_alike(ours, theirs)
    assert fused_steps(ours), reason(ours)
    assert not ours._traces.latest.unfused
