"""Graphs are reused while the model is what it was, are made anew when it is not, and go with it."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import triton_tiles as tt
from tests.integrations.generation import helpers
from tests.integrations.generation.helpers import assert_same_output, generate, outcome, prompts, reason_for
from tests.nn.families import tiny, tokens, twins, with_lora
from triton_tiles.integrations.generation import model as generation
from triton_tiles.integrations.generation import obstacles
from triton_tiles.integrations.generation.fingerprint import fingerprint

assert_generate_alike = partial(helpers.assert_generate_alike, max_new_tokens=2)


def test_one_graph_serves_all_prompts_and_sees_an_optimizers_steps(captures):
    ours, theirs = twins()
    assert_generate_alike(ours, theirs)
    for model in (ours, theirs):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    assert_generate_alike(ours, theirs, do_sample=True, **prompts(length=9, padded=False))
    assert len(captures) == 1


def test_a_weight_that_a_step_writes_is_not_held_constant(monkeypatch):
    def forward(self, x):
        self.weight[:1].mul_(1)
        return x * self.weight

    ours, _ = twins()
    monkeypatch.setattr(obstacles, "has_libraries_forward", lambda kind: True)
    ours.model.norm.__class__ = type("Writing", (nn.Module,), {"forward": forward})
    generate(ours, max_new_tokens=2)
    constants = ours._generation.idle[0].step._constants
    assert [name for name, x in ours.named_parameters() if x.data_ptr() not in constants] == ["model.norm.weight"]


def test_a_replaced_weight_is_seen(captures):
    ours, theirs = twins()
    generate(ours, max_new_tokens=2)
    for model in (ours, theirs):
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))
    assert_generate_alike(ours, theirs)
    assert len(captures) == 2


CHANGES = {
    "data": lambda model, patch: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.clone()),
    "layout": lambda model, patch: model.requires_grad_(False).model.layers[0].self_attn.q_proj.weight.t_(),
    "buffer": lambda model, patch: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 2),
    "number": lambda model, patch: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "config": lambda model, patch: model.config.rope_parameters.update(rope_theta=5.0),
    "module": lambda model, patch: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "mode": lambda model, patch: model.train(),
    "method": lambda model, patch: patch(type(model.model.rotary_emb), "forward", lambda *_: None),
    "function": lambda model, patch: patch("transformers.models.llama.modeling_llama.rotate_half", lambda x: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_fingerprint_tells(change, monkeypatch):
    model = tt.nn.convert(tiny("llama"))
    before = fingerprint(model, model.device)
    assert fingerprint(model, model.device) == before
    CHANGES[change](model, monkeypatch.setattr)
    assert fingerprint(model, model.device) != before


def test_adapters_switched_disabled_and_merged(captures):
    ours, theirs = (with_lora(tiny("llama"), target_modules=["q_proj", "down_proj"]).eval() for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    tt.nn.convert(ours)
    first = assert_generate_alike(ours, theirs)
    with ours.disable_adapter(), theirs.disable_adapter():
        assert not torch.allclose(assert_generate_alike(ours, theirs).logits[1], first.logits[1])
    assert_same_output(generate(ours, max_new_tokens=2), first)
    assert len(captures) == 2
    for model in (ours, theirs):
        torch.manual_seed(1)
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
        model.set_adapter("other")
    assert not torch.allclose(assert_generate_alike(ours, theirs).logits[1], first.logits[1])
    for model in (ours, theirs):
        model.merge_adapter()
    assert_generate_alike(ours, theirs)


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.gpu)])
def test_quantised_weights(family):
    sizes = {"intermediate_size": 64, "output_router_logits": False}
    model = tt.nn.convert(tiny(family, torch.bfloat16, **sizes), quantize=("int4", (1, 32)))
    found = generate(model, max_new_tokens=2)
    assert outcome(model) == "replayed"
    assert_same_output(found, generate(model, max_new_tokens=2, disable_compile=True), tolerance=0.05)


def test_a_model_under_accelerates_mixed_precision_is_replayed_with_its_latest_weights():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        ours, theirs = map(accelerator.prepare_model, twins())
        for _ in range(2):
            assert_same_output(*(generate(x, max_new_tokens=2) for x in (ours, theirs)), tolerance=0.05)
            assert outcome(ours) == "replayed"
            for model in (ours, theirs):
                model.lm_head.weight.data.mul_(2)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_the_report_says_that_it_is_replayed(capsys):
    model = tt.nn.convert(tiny("llama"), report=True)
    generate(model, max_new_tokens=2)
    report = capsys.readouterr().out
    assert "LlamaForCausalLM.generate: replayed." in report
    assert "1 LlamaDecoderLayer (model.layers.0): all but attention" in report


def test_the_graphs_are_bounded(captures, monkeypatch):
    monkeypatch.setattr(generation, "MOST_STEPS", 2)
    ours, _ = twins()
    for batch in (1, 2, 1, 3, 1, 2):
        assert reason_for(ours, input_ids=tokens(batch, 1)) == "replayed"
    assert len(captures) == 4


@pytest.mark.parametrize("fuse_loss", [False, True])
def test_copies_pickles_and_revert(fuse_loss, captures):
    theirs = tiny("llama")
    ours = tt.nn.convert(tt.nn.convert(copy.deepcopy(theirs), fuse_loss=fuse_loss))
    assert reason_for(ours) == "replayed"
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin) is type(ours)
        assert outcome(twin) is None
    assert_generate_alike(twin, theirs)

    step = weakref.ref(ours._generation.idle[0].step)
    captures.clear()
    assert type(tt.nn.revert(ours)) is type(theirs)
    gc.collect()
    assert step() is None
    assert ours.config._attn_implementation == theirs.config._attn_implementation
