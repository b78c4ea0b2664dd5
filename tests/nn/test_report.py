"""What `convert` says: about every parameter, and about what a call really ran."""

import pickle
import re
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import triton_tiles as tt
from tests.nn.families import tiny, tokens, with_lora
from tests.support import DEVICE, kernels_of, randn, recording

FUSED_LLAMA = [
    "  fused      2 LlamaDecoderLayers (model.layers.0, ...): all but attention",
    "  fused      1 LlamaRMSNorm (model.norm): all of it",
    "  fused      1 LlamaRotaryEmbedding (model.rotary_emb): all of it",
]


def printed_by_a_call(model, capsys, **arguments):
    capsys.readouterr()
    with torch.no_grad():
        model(tokens(), **arguments)
    return printed(capsys)


def printed(capsys):
    """Transformers 5.17 computes the rotation's angles with `@`."""
    return capsys.readouterr().out.replace("to, matmul, cat", "to, mul, cat").splitlines()


def test_the_first_call_says_what_is_fused_and_later_ones_are_silent(capsys):
    model = tiny("llama", num_hidden_layers=2)
    for _ in range(2):
        tt.nn.convert(model, report=True)
    copy = pickle.loads(pickle.dumps(model))
    for each in (model, copy):
        assert printed_by_a_call(each, capsys) == ["LlamaForCausalLM, as it was called:", *FUSED_LLAMA]
        assert printed_by_a_call(each, capsys) == []
        assert not any(module._forward_hooks for module in each.modules())


def test_a_model_that_has_run_is_reported_at_once(capsys):
    model = tt.nn.convert(tiny("llama", num_hidden_layers=2))
    assert printed_by_a_call(model, capsys) == []
    tt.nn.convert(model, report=True)
    assert printed(capsys)[-3:] == FUSED_LLAMA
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
    lines = printed_by_a_call(tt.nn.convert(tiny("glm4"), report=True), capsys)
    assert lines[1].endswith("(model.layers.0): all but repeat_interleave, cat, attention")


def test_the_loss_is_reported_as_each_call_computed_it(capsys):
    model = tt.nn.convert(tiny("llama").train(), fuse_loss=True, report=True)
    assert "The loss: to be fused when LlamaForCausalLM is called with labels" in capsys.readouterr().out
    lines = printed_by_a_call(model, capsys, labels=tokens())
    assert lines[-1] == "The loss: fused."
    assert not [line for line in lines if "not run" in line]
    for arguments, reason in (({"labels": tokens()}, "the model was in eval mode"), ({}, "there were no labels")):
        assert printed_by_a_call(model.eval(), capsys, **arguments) == []
        tt.nn.convert(model, report=True)
        assert f"The loss: not fused, as {reason}." in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("replaces_forward", [False, True])
def test_a_trainer_that_calls_the_backbone_and_a_head_of_its_own(replaces_forward, capsys):
    def own_loss(model, ids):
        logits = F.linear(model.model(ids).last_hidden_state, model.lm_head.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    model = tt.nn.convert(tiny("llama", num_hidden_layers=2).train(), fuse_loss=True, report=True)
    assert "The loss: fused" not in capsys.readouterr().out
    if replaces_forward:
        model.forward = MethodType(own_loss, model)
    title, *blocks, head, loss = printed_by_a_call(model if replaces_forward else lambda x: own_loss(model, x), capsys)
    assert title.startswith(
        "LlamaForCausalLM," if replaces_forward else "LlamaModel (model), as it was called on its own"
    )
    assert blocks == FUSED_LLAMA
    assert head.startswith(f"  {'not run' if replaces_forward else 'outside'}    1 linear layer (lm_head)")
    assert loss == "The loss: not fused, as the forward of LlamaForCausalLM did not run."


def test_calls_of_forward_itself_are_reported_by_the_second(capsys):
    model = tt.nn.convert(with_lora(tiny("llama").train()).get_base_model(), fuse_loss=True, report=True)
    first, second = (printed_by_a_call(model.forward, capsys, labels=tokens()) for _ in range(2))
    assert first == []
    assert second[-1] == "The loss: fused."
    assert not [line for line in second if "not " in line]


def test_a_convolution_whose_weight_goes_to_torch_is_not_counted_as_ours(capsys):
    heads = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    kinds = ["linear_attention", "full_attention"]
    torch.compile(torch.neg, backend="eager")(torch.ones(1))  # which patches the __init__ of activations made in a call
    model = tt.nn.convert(tiny("qwen3_5_text", layer_types=kinds, num_hidden_layers=2, **heads), report=True)
    before = capsys.readouterr().out
    with recording() as plans:
        lines = printed_by_a_call(model, capsys, use_cache=True)
    assert not [name for name in kernels_of(plans) if "convolution" in name]
    convolution = "1 depthwise convolution (model.layers.0.linear_attn.conv1d)"
    assert [line.partition(":")[0] for line in lines if "not run" in line] == [f"  not run    {convolution}"]
    tt.nn.convert(model, report=True)
    for report in (before, capsys.readouterr().out):
        assert "converted  1 depthwise" not in report
        assert convolution in report
    printed_by_a_call(model, capsys, use_cache=False)
    tt.nn.convert(model, report=True)
    assert "converted  1 depthwise" in capsys.readouterr().out


def test_layers_that_a_fused_block_calls_or_passes_over(capsys):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.spare = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            return self.down(self.up(x).relu())

    tt.nn.convert(Layer().to(DEVICE), report=True)(randn(4, 8))
    *_, block, layer = capsys.readouterr().out.splitlines()
    assert block == "  fused      1 Layer (the model): all of it"
    assert layer.startswith("  not run    1 linear layer (spare): it was not called")


def test_every_parameter_is_accounted_for(capsys):
    model = tiny("llama4_text", num_local_experts=8, intermediate_size_mlp=48, tie_word_embeddings=True)
    tt.nn.convert(model, report=True)
    report, total = capsys.readouterr().out, sum(x.numel() for x in model.parameters())
    experts = sum(x.numel() for x in model.model.layers[0].feed_forward.experts.parameters())
    assert "  left       1 Llama4TextExperts (model.layers.0.feed_forward.experts)" in report
    assert f"The other parameters: {experts:,} in Llama4TextExperts, " in report
    others = sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) in \w", report))
    ours = sum(x.weight.numel() for x in model.modules() if type(x) is tt.nn.Linear)
    assert ours + others == total
    assert f"{ours / total:.1%} of {total:,} parameters" in report


def test_t5s_self_attention_is_fused_but_for_its_table_of_biases(capsys):
    config = transformers.T5Config(vocab_size=48, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = tt.nn.convert(transformers.T5EncoderModel(config).to(DEVICE).eval(), report=True)
    (line,) = [x for x in printed_by_a_call(model, capsys) if "T5LayerSelfAttention" in x]
    assert line.startswith("  fused ")
    assert line.endswith("embedding, attention")


def test_a_block_that_embeds_its_own_condition_is_reported_as_unfused(capsys):
    class DiTBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.condition, self.up, self.down = nn.Embedding(48, 8), nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, labels):
            return self.down(F.gelu(self.up(self.condition(labels))))

    model = tt.nn.convert(nn.Sequential(DiTBlock()).to(DEVICE), report=True)
    assert printed_by_a_call(model, capsys)[1:] == ["  not fused  1 DiTBlock (0): it starts with an embedding"]


def test_nothing_is_claimed_of_a_compiled_layer(capsys):
    model = tt.nn.convert(tiny("llama"), report=True)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    assert printed_by_a_call(model, capsys)[3:] == ["  not fused  1 LlamaDecoderLayer (model.layers.0): it is compiled"]
