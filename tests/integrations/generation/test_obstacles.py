"""What cannot be replayed takes transformers' loop, gives its result, and says why."""

import threading

import pytest
import torch
from torch import nn

import triton_tiles as tt
from tests.integrations.generation.helpers import assert_generate_alike, generate, reason_for
from tests.nn.families import tiny, tokens, twins
from tests.support import DEVICE
from triton_tiles.integrations.generation import obstacles, step
from triton_tiles.integrations.generation.attention import our_attention
from triton_tiles.integrations.generation.host_check import HostCheck

llama = pytest.importorskip("transformers.models.llama.modeling_llama")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "there is no cache"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"disable_compile": True}, "disable_compile"),
        ({"max_new_tokens": 1}, "only one token"),
        ({"token_type_ids": tokens() * 0}, "token_type_ids"),
        ({"attention_mask": tokens(2, 4) > 20}, "an entry for each token"),
    ],
)
def test_options(options, reason):
    assert reason in reason_for(tt.nn.convert(tiny("gpt2")), **options)


def test_assisted_generation_is_not_reported_as_the_call_before():
    ours, theirs = twins()
    options = {"input_ids": tokens(1, 3).repeat(1, 2), "max_new_tokens": 2}
    assert reason_for(ours, **options) == "replayed"
    assert_generate_alike(ours, theirs, "not replayed, as it is assisted", prompt_lookup_num_tokens=2, **options)


_DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", _DYNAMIC_ROPE, "waits for a value"),
        ("llama", {"attn_implementation": "flex_attention"}, "flex_attention"),
        ("bloom", {}, "not replayed"),
        ("deepseek_v3", {}, "not replayed"),
        ("ctrl", {}, "its own prepare_inputs_for_generation"),
        ("phi3", {"original_max_position_embeddings": 7}, "original_max_position_embeddings"),
        ("llama4_text", {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32}, "its mask is"),
    ],
)
def test_models(family, options, reason):
    assert reason in reason_for(tt.nn.convert(tiny(family, **options)))


class Counting(nn.SiLU):
    def forward(self, x):
        return super().forward(x)


def counting_step(patch, model):
    rotate_half = llama.rotate_half

    def counted(x):
        model.calls = getattr(model, "calls", 0) + 1
        return rotate_half(x)

    patch(llama, "rotate_half", counted)


def other_attention(patch, model):
    model.set_attn_implementation("eager")
    attend = llama.eager_attention_forward
    patch(llama, "eager_attention_forward", lambda module, query, *rest, **more: attend(module, -query, *rest, **more))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch, model: model.model.norm.register_forward_hook(print), "model.norm has a hook"),
        (lambda patch, model: setattr(model.lm_head, "forward", torch.relu), "forward has been replaced"),
        (lambda patch, model: setattr(model.model.layers[0].mlp, "act_fn", Counting()), "outside the libraries"),
        (lambda patch, model: model.model.norm.to("meta"), "is on meta"),
        (lambda patch, model: setattr(model.model.layers[0].mlp, "act_fn", nn.Dropout()), "draws random numbers"),
        (lambda patch, model: setattr(model.train().model.layers[0].self_attn, "attention_dropout", 0.1), "dropout"),
        (lambda patch, model: patch(obstacles, "DEVICE_TYPES", set()), "not on a GPU"),
        (counting_step, "changes the model's state"),
        (other_attention, "computes something that our kernel does not"),
    ],
)
def test_changed_models(change, reason, monkeypatch):
    model = tt.nn.convert(tiny("llama"))
    change(monkeypatch.setattr, model)
    assert reason in reason_for(model)


@pytest.mark.parametrize(
    "call", [lambda x: x.sum().item(), lambda x: bool(x[0]), lambda x: x[x > 0], torch.nonzero, torch.rand_like]
)
def test_the_host_check_refuses(call):
    x = torch.ones(3, device=DEVICE)
    with HostCheck(x.device), pytest.raises(obstacles.Obstacle):
        call(x)


def test_a_processor_that_changes_the_model_is_warned_of_and_ends_replaying():
    def changing(input_ids, scores):
        model.model.layers[0].self_attn.scaling *= 2
        return scores

    model = tt.nn.convert(tiny("llama"))
    with pytest.warns(UserWarning, match="changed during generate"):
        generate(model, logits_processor=[changing], max_new_tokens=2)
    assert "in an earlier call" in reason_for(model, logits_processor=[changing])
    assert reason_for(model) == "replayed"


@pytest.mark.filterwarnings("ignore")
def test_training_mode_with_checkpointing():
    """Some releases of transformers drop the cache there, and others keep it."""
    ours, theirs = twins()
    for model in (ours, theirs):
        model.train().gradient_checkpointing_enable()
    assert_generate_alike(ours, theirs, "", max_new_tokens=2)


def test_a_failed_capture_is_reported_once_and_not_tried_again(monkeypatch, capsys):
    attempts = []

    def failing(function, device):
        attempts.append(function)
        raise RuntimeError("no capture today\nand more")

    monkeypatch.setattr(step, "captured", failing)
    ours, theirs = twins()
    tt.nn.convert(ours, report=True)
    for _ in range(2):
        assert_generate_alike(ours, theirs, "not replayed", max_new_tokens=2)
    line = "LlamaForCausalLM.generate: not replayed, as capturing a step failed with RuntimeError: no capture today.\n"
    assert (capsys.readouterr().out.count(line), len(attempts)) == (1, 1)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_other_threads_keep_their_attention_during_a_capture(implementation):
    model, found = tiny("llama", attn_implementation=implementation), []
    inputs = {"input_ids": tokens(), "attention_mask": tokens() > 9}
    thread = threading.Thread(target=lambda: found.append(model(**inputs).logits))
    with our_attention(model):
        thread.start()
        thread.join()
    assert torch.equal(found[0], model(**inputs).logits)
