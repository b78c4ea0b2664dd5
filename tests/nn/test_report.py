"""What `convert` says about blocks, which are fused only when they are called."""

import pickle

import torch

import triton_tiles as tt
from tests.nn.families import tiny, tokens

FUSED_LLAMA = [
    "  fused      2 LlamaDecoderLayers (model.layers.0, ...): all but attention",
    "  fused      1 LlamaRMSNorm (model.norm): all of it",
]


def printed_by_a_call(model, capsys):
    capsys.readouterr()
    with torch.no_grad():
        model(tokens())
    return capsys.readouterr().out.splitlines()


def test_the_first_call_says_what_is_fused_and_later_ones_are_silent(capsys):
    model = tiny("llama", num_hidden_layers=2)
    for _ in range(2):
        tt.nn.convert(model, report=True)
    copy = pickle.loads(pickle.dumps(model))
    for each in (model, copy):
        assert printed_by_a_call(each, capsys) == ["LlamaForCausalLM, as it was called:", *FUSED_LLAMA]
        assert printed_by_a_call(each, capsys) == []
        assert not each._forward_hooks


def test_a_model_that_has_run_is_reported_at_once(capsys):
    model = tt.nn.convert(tiny("llama", num_hidden_layers=2))
    assert printed_by_a_call(model, capsys) == []
    tt.nn.convert(model, report=True)
    assert capsys.readouterr().out.splitlines()[-2:] == FUSED_LLAMA
    assert not model._forward_hooks


def test_a_block_that_is_not_fused_has_its_reason_and_its_parts_are_listed(capsys):
    model = tt.nn.convert(tiny("llama"), report=True)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    lines = printed_by_a_call(model, capsys)
    assert "  fused      1 LlamaMLP (model.layers.0.mlp): all of it" in lines
    assert lines[-1].startswith(
        "  not fused  1 LlamaDecoderLayer (model.layers.0): its forward calls a LlamaMLP that has"
    )


def test_what_a_fused_block_leaves_out_is_named(capsys):
    lines = printed_by_a_call(tt.nn.convert(tiny("opt"), report=True), capsys)
    assert lines[1].endswith("(model.decoder.layers.0): all but attention, layer_norm, fc1, relu, fc2, add")
