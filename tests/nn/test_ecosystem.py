"""A model whose layers are fused, under the tools of transformers, Accelerate and torch."""

import copy
import pickle

import pytest
import torch

import triton_tiles as tt
from tests.nn.families import (
    assert_agree,
    assert_train_alike,
    branches_behind,
    fused_steps,
    loss_and_gradients,
    tiny,
    tokens,
    twins,
)
from tests.support import DEVICE, recording

transformers = pytest.importorskip("transformers")

WHOLE_LAYER = "norm 3 | 1 | norm gated 1"


def test_the_trainer_accumulates_gradients(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": row, "labels": row.clone()} for row in tokens(8).cpu()]
    rows[0]["labels"][2:] = -100  # so the batches count for different numbers of tokens
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.5, "save_strategy": "no", "report_to": [], "dataloader_pin_memory": False}
    theirs, steps = tiny("llama"), []
    ours = tt.nn.convert(copy.deepcopy(theirs), fuse_loss=True)
    for model in (ours, theirs):
        before = [x.detach().clone() for x in model.parameters()]
        transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows).train()
        steps.append([x - y for x, y in zip(model.parameters(), before, strict=True)])
    assert_agree(*steps, tolerance=1e-3)
    assert fused_steps(ours.model.layers[0]) == WHOLE_LAYER


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"cache_implementation": "static"}), ("llama", {"num_beams": 2}), ("gpt2", {})],
    ids=["llama", "static cache", "beams", "gpt2"],
)
def test_generate(family, options):
    ours, theirs = twins(family)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5], device=DEVICE)
    options = options | {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "disable_compile": True}
    found, expected = (
        model.generate(tokens(), attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
        for model in (ours, theirs)
    )
    assert_agree(found.logits, expected.logits)
    assert torch.equal(found.sequences, expected.sequences)
    layer = ours.model.layers[0] if family == "llama" else ours.transformer.h[0]
    assert fused_steps(layer).startswith("norm 3 | 1 | norm")
    assert layer._traces.count <= 3, "each token is traced anew"


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, theirs = twins()
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours(tokens(), labels=tokens(), use_cache=False)
    with recording() as first:
        loss = ours(tokens(), labels=tokens(), use_cache=False).loss
    with recording() as second:
        loss.backward()
    assert_agree([loss, *(x.grad for x in ours.parameters())], loss_and_gradients(theirs))
    assert fused_steps(ours.model.layers[0]) == WHOLE_LAYER
    assert len(second) > 2 * (len(first) - 2), "the layer did not run again"  # two plans make the rotary tables


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_drops_the_same_elements_again(reentrant):
    plain = tt.nn.convert(tiny("gpt2", resid_pdrop=0.25, attn_pdrop=0.0, embd_pdrop=0.0, use_cache=False)).train()
    checkpointed, runs = copy.deepcopy(plain), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (checkpointed, plain):
        torch.manual_seed(1)
        model(tokens(), labels=tokens()).loss.backward()
        runs.append([x.grad for x in model.parameters()])
    assert_agree(*runs)


def test_hidden_states_and_attentions():
    ours, theirs = twins(attn_implementation="eager", num_hidden_layers=2)
    ours(tokens())
    for name in ("hidden_states", "attentions"):
        found, expected = (model(tokens(), **{f"output_{name}": True})[name] for model in (ours, theirs))
        assert_agree(found, expected)
    assert_train_alike(ours, theirs)


def test_hidden_states_of_a_model_as_small_as_a_block():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    theirs = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=1, **sizes)).to(DEVICE)
    ours, images = tt.nn.convert(copy.deepcopy(theirs)), torch.randn(2, 3, 8, 8, device=DEVICE)
    assert_agree(*(model(images, output_hidden_states=True).hidden_states for model in (ours, theirs)), tolerance=1e-2)


def test_layers_fuse_under_a_default_device():
    ours, theirs = twins()
    with torch.device(DEVICE):
        assert_train_alike(ours, theirs)
    assert fused_steps(ours.model.layers[0]) == WHOLE_LAYER


def test_a_layer_stays_fused_when_hidden_states_are_asked_for():
    ours, _ = twins()
    assert branches_behind(ours(tokens(), output_hidden_states=True).hidden_states[-1]) >= 4


def test_save_pretrained_writes_the_plain_model(tmp_path):
    ours, theirs = twins()
    loss_and_gradients(ours)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert [*map(type, loaded.modules())] == [*map(type, theirs.modules())]
    torch.testing.assert_close(loaded.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_device_map_with_a_layer_on_disk(tmp_path):
    pytest.importorskip("accelerate")
    theirs = tiny("llama", num_hidden_layers=2)
    theirs.save_pretrained(tmp_path)
    names = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(names, 0 if DEVICE == "cuda" else DEVICE) | {"model.layers.1": "disk"}
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "x")
    tt.nn.convert(ours)
    with torch.no_grad():
        for _ in range(2):
            assert_agree([ours(tokens()).logits], [theirs(tokens()).logits])
    assert ours.model.layers[1].mlp.up_proj.weight.is_meta


@pytest.mark.parametrize("whole", [True, False], ids=["the model", "each layer"])
def test_compile_on_top(whole):
    torch.compiler.reset()
    ours, theirs = twins()
    loss_and_gradients(ours)
    (ours if whole else ours.model.layers[0]).compile(backend="aot_eager", fullgraph=True)
    found = loss_and_gradients(ours, use_cache=False)
    assert_agree(found, loss_and_gradients(theirs))
    assert branches_behind(found[0]) == (not whole)  # the last norm's


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_after_a_call_reads_its_own_parameters(clone):
    ours, theirs = twins()
    loss_and_gradients(ours)
    copied = clone(ours)
    for parameter in ours.parameters():
        parameter.detach().zero_()
    assert_train_alike(copied, theirs)
    assert fused_steps(copied.model.layers[0]) == WHOLE_LAYER


def test_functional_call():
    ours, theirs = twins()
    loss_and_gradients(ours)
    others = {name: 0.5 * x for name, x in theirs.named_parameters()}
    assert_agree(*([torch.func.functional_call(model, others, tokens()).logits] for model in (ours, theirs)))


def test_training_goes_on_after_inference_mode():
    ours, theirs = twins()
    with torch.inference_mode():
        assert_agree([ours(tokens()).logits], [theirs(tokens()).logits])
    assert_train_alike(ours, theirs)


def test_layers_fuse_in_inference_mode():
    ours, _ = twins()
    with torch.inference_mode():
        ours(tokens())
    assert fused_steps(ours.model.layers[0]) == WHOLE_LAYER
