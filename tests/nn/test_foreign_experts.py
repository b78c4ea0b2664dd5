"""Mixtures of experts in transformers, converted, against their own eager experts."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch

import triton_tiles as tt
from tests.nn.families import (
    assert_agree,
    assert_train_alike,
    branches_behind,
    loss_and_gradients,
    tiny,
    tokens,
    twins,
    with_lora,
)
from tests.support import DEVICE, kernels_of, randn, recording, run_script
from triton_tiles.epilogues.tracing import trace_cache


def experts_of(model):
    return model.model.layers[0].mlp.experts


def runs_fused(call):
    with recording() as plans:
        call()
    assert "list_work_tiles" in kernels_of(plans)
    return "sort_choices" in kernels_of(plans)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "olmoe", "deepseek_v3", "gpt_oss"])
def test_loss_and_gradients(family):
    """The loss includes the router's own, where the family has one."""
    ours, theirs = twins(family)
    for model in (ours, theirs):
        experts_of(model).limit = 0.5  # so that gpt-oss clamps
    assert runs_fused(lambda: assert_train_alike(ours, theirs))


def test_the_rest_of_the_layer_stays_fused():
    ours, theirs = twins("qwen3_moe", output_router_logits=False)
    found = loss_and_gradients(ours)
    assert_agree(found, loss_and_gradients(theirs))
    assert branches_behind(found[0]) >= 2


def routed(largest):
    return randn(9, 32, grad=True), torch.randint(largest, (9, 2)).to(DEVICE), randn(9, 2, grad=True)


def passes(experts, inputs):
    y = experts(*inputs)
    return y, *torch.autograd.grad(y.square().sum(), [*inputs[::2], *experts.parameters()])


GATES = {
    "as it was": (None, True),
    "swapped": (lambda y: y.chunk(2, -1)[0] * y.chunk(2, dim=-1)[1].tanh(), True),
    "by slices": (lambda y: y[:, :16] * y[:, 16:], False),
    "across columns": (lambda y: y.chunk(2, -1)[0].softmax(-1), False),
}


@pytest.mark.parametrize("gate", GATES)
def test_any_gate_is_right_and_other_ranks_experts_are_skipped(gate):
    (function, is_fused), (ours, theirs) = GATES[gate], map(experts_of, twins("qwen3_moe"))
    theirs.config._experts_implementation = "batched_mm"
    if function:
        ours._apply_gate = theirs._apply_gate = function
    x, index, weights = routed(6)
    y, of_x, of_weights, *others = passes(theirs, (x, index.clamp(max=3), weights * (index < 4)))
    expected = (y, of_x, of_weights * (index < 4), *others)
    assert runs_fused(lambda: assert_agree(passes(ours, (x, index, weights)), expected)) == is_fused


def test_a_gate_is_traced_once_until_it_is_replaced():
    ours, theirs = map(experts_of, twins("qwen3_moe"))
    inputs = routed(4)
    with mock.patch.object(trace_cache, "trace", wraps=trace_cache.trace) as trace:
        assert torch.equal(ours(*inputs), ours(*inputs))
    assert trace.call_count == 1
    theirs.config._experts_implementation = "batched_mm"
    ours._apply_gate = theirs._apply_gate = GATES["swapped"][0]
    assert_agree([ours(*inputs)], [theirs(*inputs)])


def test_a_changed_limit_is_followed():
    ours, theirs = map(experts_of, twins("gpt_oss"))
    inputs = routed(4)
    for ours.limit in (7.0, 0.1):
        theirs.limit = ours.limit
        assert_agree([ours(*inputs)], [theirs(*inputs)])


@pytest.mark.parametrize(("family", "is_fused"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_under_compile(family, is_fused):
    ours, theirs = map(experts_of, twins(family))
    compiled, inputs = torch.compile(ours, backend="aot_eager", fullgraph=True), routed(4)
    assert runs_fused(lambda: assert_agree(passes(compiled, inputs), passes(theirs, inputs))) == is_fused


@pytest.mark.parametrize(("family", "is_added_later"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_lora_on_the_experts(family, is_added_later):
    """The adapters run beside the weights, whose own gradient is never made."""
    options = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    ours, theirs = twins(family)
    ours = with_lora(ours, **options) if is_added_later else tt.nn.convert(with_lora(copy.deepcopy(theirs), **options))
    theirs = with_lora(theirs, **options)
    with recording() as plans:
        assert runs_fused(lambda: assert_train_alike(ours, theirs))
    ragged = [launch.name for plan in plans for launch in plan.launches if "raggedk" in launch.name]
    assert len(ragged) == 4  # two factors for each projection
    ours.config._experts_implementation = "eager"
    assert_train_alike(ours, theirs)


def test_autocast_and_checkpointing():
    ours, theirs = twins("qwen3_moe", num_experts=2)  # every token takes both, so that no rounding changes its route
    ours.train().gradient_checkpointing_enable()
    assert_agree(loss_and_gradients(ours, torch.bfloat16, use_cache=False), loss_and_gradients(theirs), tolerance=0.1)


def test_greedy_text():
    ours, theirs = twins("olmoe", output_router_logits=False)
    assert torch.equal(*(model.generate(tokens(1), max_new_tokens=2, do_sample=False) for model in (ours, theirs)))


def test_a_model_can_be_pickled_and_is_not_kept_alive():
    ours, _ = twins("mixtral", output_router_logits=False)
    loss = loss_and_gradients(ours)[0].detach()
    copied, alive = pickle.loads(pickle.dumps(ours)), weakref.ref(experts_of(ours))
    del ours
    gc.collect()
    assert alive() is None
    assert runs_fused(lambda: torch.testing.assert_close(loss_and_gradients(copied)[0], loss))


def test_the_report_counts_the_experts(capsys):
    tt.nn.convert(tiny("mixtral"), report=True)
    assert "converted  1 expert layer" in capsys.readouterr().out


def test_an_implementation_that_was_asked_for_stays():
    model = tiny("mixtral")
    model.config._experts_implementation = "sonicmoe"
    with pytest.warns(UserWarning, match="1 expert layer .* its experts_implementation is 'sonicmoe'"):
        assert tt.nn.convert(copy.deepcopy(model)).config._experts_implementation == "sonicmoe"


def test_it_can_be_asked_for_by_name():
    model = tiny("mixtral", experts_implementation="triton_tiles")
    assert runs_fused(lambda: model(tokens()))


@pytest.mark.parametrize("is_first", [True, False])
def test_it_is_offered_whichever_is_imported_first(tmp_path, is_first):
    """With a stand-in for transformers, which takes seconds to import."""
    (tmp_path / "transformers" / "integrations").mkdir(parents=True)
    (tmp_path / "transformers" / "__init__.py").touch()
    source = "class ExpertsInterface:\n    def register(name, function): print(name)"
    (tmp_path / "transformers" / "integrations" / "moe.py").write_text(source)
    modules = ["triton_tiles", "transformers.integrations.moe"][:: 1 if is_first else -1]
    script = (
        f"import sys; sys.path.insert(0, sys.argv[1]); import {', '.join(modules)}; assert 'torch' not in sys.modules"
    )
    assert run_script(script, tmp_path) == "triton_tiles\n"


def test_it_runs_where_nothing_else_of_ours_was_imported():
    script = """
        import torch, triton_tiles

        module = torch.nn.Module()
        module.up_proj, module.down_proj, module.act_fn = torch.ones(2, 8, 8), torch.ones(2, 8, 8), torch.nn.ReLU()
        module.has_gate = module.has_bias = module.is_transposed = False
        y = triton_tiles._experts_forward(module, torch.ones(1, 8), torch.tensor([[1]]), torch.ones(1, 1))
        print(y.sum().item())
    """
    assert float(run_script(script)) == 8 * 8 * 8
