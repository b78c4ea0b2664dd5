"""Batches of changing sizes share recordings, and a replayed pass gives what a new one would."""

from unittest import mock

import pytest
import torch

from tests.nn.families import assert_agree, assert_train_alike, loss_and_gradients, tokens, twins, with_lora
from tests.support import DEVICE, recording
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.ops.common import op, replay
from triton_tiles.ops.common.token_axes import most_tokens, ranges_near
from triton_tiles.ops.product.op import gemm
from triton_tiles.plans.job import Job
from triton_tiles.plans.strided import Strided
from triton_tiles.runtime import device, execution
from triton_tiles.runtime.compiler import Variant
from triton_tiles.tuning.tuner import forget_plans

WIDE = {"hidden_size": 256, "intermediate_size": 704, "head_dim": 64, "num_attention_heads": 4}


def counting_recordings():
    return mock.patch.object(replay._Pass, "record", autospec=True, side_effect=replay._Pass.record)


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_other_sizes_in_a_range_are_not_planned_again(family):
    ours, theirs = twins(family)
    loss_and_gradients(ours, input_ids=tokens(2, 11))
    with counting_recordings() as record:
        for shape in [(2, 13), (3, 9)]:
            assert_train_alike(ours, theirs, input_ids=tokens(*shape))
    assert [call.args[1:] for call in record.call_args_list if call.args[-1]] == []


def test_two_lengths_before_one_backward_pass_and_then_a_fused_optimizer():
    def step(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        states = [model.model(tokens(2, length)).last_hidden_state for length in (9, 12)]
        sum(x.square().mean() for x in states).backward()
        optimizer.step()
        model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        return *states, model.model(tokens(2, 9)).last_hidden_state

    assert_agree(*map(step, twins()))


def test_ranges_cover_all_lengths_and_waste_at_most_a_quarter():
    assert all(size <= most_tokens(size) <= max(1.25 * size, size + 16) for size in range(17, 40_000))
    assert ranges_near(2000, 2) == [1536, 1792, 2048, 2560, 3072]
    assert ranges_near(20, 2) == [32, 48, 64]


@pytest.fixture
def planning_for_hopper(monkeypatch):
    monkeypatch.setattr(op, "describe_device", lambda *_: device.TARGETS["sm_90"])
    monkeypatch.setattr(execution, "interpret", lambda *_: None)
    forget_plans()
    yield
    forget_plans()


def planned(model, batch, length):
    """The launches of the layer's two passes."""
    layer = next(x for x in model.modules() if type(x).__name__.endswith("DecoderLayer"))
    x = torch.zeros(batch, length, 256, dtype=torch.bfloat16, requires_grad=True)
    with recording() as plans:
        y = layer(x, position_embeddings=tuple(torch.zeros(2, 1, length, 64, dtype=torch.bfloat16)))
        y.backward(torch.ones_like(y))
    return [(plan.results, plan.workspaces, x.kernel, x.programs, x.arguments) for plan in plans for x in plan.launches]


def wide_model(adapted):
    model = twins("qwen2", dtype=torch.bfloat16, **WIDE)[0].cpu()
    return with_lora(model, r=16).bfloat16() if adapted else model


@pytest.mark.triton_version
@pytest.mark.usefixtures("planning_for_hopper")
@pytest.mark.parametrize("adapted", [False, True])
def test_a_shared_recording_launches_what_a_new_one_would(adapted):
    model, shapes = wide_model(adapted), [(4, 160), (3, 171), (5, 113), (2, 319), (4, 129)]
    shared = [planned(model, *shape) for shape in shapes]
    for shape, launches in zip(shapes[1:], shared[1:], strict=True):
        forget_plans()
        assert planned(model, *shape) == launches


@pytest.mark.triton_version
@pytest.mark.usefixtures("planning_for_hopper")
def test_preparing_finds_the_kernels_of_later_lengths():
    def kernels(passes):
        lists = [x.launches for each in passes for recordings in each.recordings.values() for x in recordings]
        return {Variant.of(x) for each in lists for step in each._steps for x in step.executable.plan.launches}

    model = wide_model(adapted=False)
    replay._by_last_use.clear()
    planned(model, 4, 90)
    passes = list(replay._by_last_use)
    first = kernels(passes)
    replay._prepare(passes, 4 * 90)
    prepared = kernels(passes)
    for length in (29, 41, 77, 131, 203, 257, 333):
        planned(model, 4, length)
    assert first < prepared == kernels(replay._by_last_use)


@pytest.mark.gpu
def test_nothing_compiles_after_the_second_range_of_lengths():
    ours, theirs = twins("qwen2", dtype=torch.bfloat16, max_position_embeddings=512, **WIDE)
    layers = [model.model for model in (ours, theirs)]

    def step(length):
        found, expected = (model(tokens(4, length).to(DEVICE)).last_hidden_state for model in layers)
        found.sum().backward()
        assert (found - expected).float().norm() < 0.05 * expected.float().norm()

    forget_plans()
    step(90)
    step(130)
    with (
        mock.patch("triton.compiler.ASTSource.make_ir", side_effect=AssertionError) as refusal,
        mock.patch("triton.experimental.gluon._runtime.GluonASTSource.make_ir", refusal),
    ):
        for length in (41, 77, 203, 333):
            step(length)


@pytest.mark.usefixtures("planning_for_hopper")
def test_a_length_that_equals_the_number_of_heads_is_planned_like_its_neighbours():
    model = wide_model(adapted=False)
    planned(model, 40, WIDE["num_attention_heads"])
    with counting_recordings() as record:
        planned(model, 30, WIDE["num_attention_heads"] + 1)
    assert not record.called


def test_the_tuners_key_can_be_made_where_a_symbol_was_put_on_the_wrong_axis():
    """On a GPU every plan asks for it, at the most tokens of its range."""
    a, b = (Strided(slot, torch.bfloat16, shape, (shape[1], 1)) for slot, shape in enumerate([(2, 256), (32, 48)]))
    job = Job(device.TARGETS["sm_90"], (a, b), (), identity(torch.float32, torch.bfloat16), (), None, False)
    assert gemm.tuning_sizes(job)[1:] == (48, 256)
