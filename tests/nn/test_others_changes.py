"""`convert` keeps what a model computes, whoever patched or wrapped it, and says when that keeps a layer off."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import triton_tiles as tt
from tests.nn.test_convert import converted, gpt2_mlp, launches, llama_mlp
from tests.nn.twins import assert_alike, result_and_gradients
from tests.support import DEVICE, randn, recording
from triton_tiles.nn import subclasses


def doubled(function):
    return lambda *args: 2 * function(*args)


def convolutions():
    return nn.Sequential(nn.Conv1d(10, 10, 3, groups=10), nn.Unflatten(1, (2, 7)), nn.Conv2d(10, 10, 1, groups=10))


PATCHES = {
    "block": (llama_mlp, type, "forward"),
    "activation": (llama_mlp, lambda block: type(block.act_fn), "forward"),
    "Linear": (llama_mlp, lambda _: nn.Linear, "forward"),
    "F.linear": (llama_mlp, lambda _: F, "linear"),
    "Conv1D": (gpt2_mlp, lambda block: type(block.c_fc), "forward"),
    "Conv1d": (convolutions, lambda _: nn.Conv1d, "_conv_forward"),
    "Conv2d": (convolutions, lambda _: nn.Conv2d, "forward"),
}


@pytest.mark.filterwarnings("ignore:convert")
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_on_a_class_takes_effect(name, convert_first, monkeypatch):
    make, owner, attribute = PATCHES[name]
    theirs, x = make().to(DEVICE), randn(10, 16, grad=True)
    ours, before = copy.deepcopy(theirs), theirs(x)
    if convert_first:
        tt.nn.convert(ours)(x)
    monkeypatch.setattr(owner(theirs), attribute, doubled(getattr(owner(theirs), attribute)))
    assert not torch.allclose(theirs(x), before)
    assert_alike(ours if convert_first else tt.nn.convert(ours), theirs, x, roundings=8)


def test_a_patch_that_was_taken_back_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(subclasses, "_made", {})  # as in a process that has converted nothing yet
    block = gpt2_mlp()
    with monkeypatch.context() as patch:
        patch.setattr(type(block.c_fc), "forward", doubled(type(block.c_fc).forward))
        with pytest.warns(UserWarning, match="its class has been patched"):
            converted(block)
    assert launches(converted(block), randn(10, 16)) == 2


def test_a_class_whose_name_is_bound_to_another(monkeypatch):
    theirs = llama_mlp()
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP", type("Other", (nn.Identity,), {}))
    ours = converted(theirs)
    assert isinstance(ours, type(theirs))
    assert_alike(ours, theirs, randn(10, 16, grad=True), roundings=8)


@pytest.mark.parametrize("convert_first", [False, True])
def test_offloaded_layers_are_converted(convert_first):
    accelerate = pytest.importorskip("accelerate")
    theirs, x = llama_mlp(), randn(10, 16)
    ours = converted(theirs) if convert_first else copy.deepcopy(theirs)
    accelerate.cpu_offload(ours, torch.device(DEVICE))
    with warnings.catch_warnings(action="error"):
        tt.nn.convert(ours)
    assert ours.up_proj.weight.is_meta
    assert launches(ours, x) == 3
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_replaced_forward_is_kept_with_a_warning():
    """As transformers' tensor parallelism does it."""
    theirs, x = llama_mlp(), randn(10, 16)
    ours = copy.deepcopy(theirs)
    for block in (ours, theirs):
        for layer in (block.gate_proj, block.up_proj):
            layer.forward = doubled(layer.forward)
    with pytest.warns(UserWarning, match=r"left 2 linear layers \(gate_proj, \.\.\.\): its forward has been replaced"):
        tt.nn.convert(ours)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Conv2d(3, 4, 1), "changed nothing.*not depthwise"), (nn.Tanh(), "found no layer")]
)
def test_doing_nothing_is_not_silent(model, message):
    with pytest.warns(UserWarning, match=message):
        tt.nn.convert(model)


def adapted(model, config):
    torch.manual_seed(0)
    model = pytest.importorskip("peft").inject_adapter_in_model(config, model)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv1d, (2, 4, 6)), (nn.Conv2d, (2, 4, 6, 5))])
def test_lora_on_a_converted_depthwise_convolution(layer, shape):
    config = pytest.importorskip("peft").LoraConfig(r=8, target_modules=["0"])
    base = nn.Sequential(layer(4, 4, 3, groups=4)).to(DEVICE)
    ours, x = adapted(converted(base), config), randn(*shape, grad=True)
    assert_alike(ours, adapted(base, config), x, roundings=8)
    assert launches(ours, x) == 1


def test_glora_before_convert():
    peft = pytest.importorskip("peft")
    if not hasattr(peft, "GloraConfig"):
        pytest.skip("this PEFT has no GLoRA")
    theirs = adapted(llama_mlp(), peft.GloraConfig(r=2, target_modules=["up_proj"]))
    assert_alike(converted(theirs), theirs, randn(10, 16, grad=True), roundings=8)


@pytest.mark.parametrize(("names_ours", "products"), [(True, 9), (False, 12)])
def test_the_manuals_selective_checkpoint_policy(names_ours, products):
    theirs = nn.Sequential(*(module for _ in range(3) for module in (nn.Linear(16, 16), nn.Tanh()))).to(DEVICE)
    ours, x = converted(theirs), randn(10, 16, grad=True)
    saved = [
        torch.ops.aten.mm.default,
        torch.ops.aten.addmm.default,
        *[torch.ops.triton_tiles.gemm.default] * names_ours,
    ]
    policy = partial(create_selective_checkpoint_contexts, saved)
    with recording() as plans:
        checkpoint(ours, x, use_reentrant=False, context_fn=policy).sum().backward()
    assert sum("gemm" in plan.launches[0].kernel.__name__ for plan in plans) == products
    torch.testing.assert_close(x.grad, torch.autograd.grad(theirs(x).sum(), x)[0])


def test_the_report_names_a_layer_that_is_never_called(capsys):
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1d, self.out = nn.Conv1d(4, 4, 3, groups=4), nn.Linear(4, 4)

        def forward(self, x):
            return self.out(F.conv1d(x, self.conv1d.weight, groups=4).mT.to(self.out.weight.dtype))

    tt.nn.convert(Mixer(), report=True)
    report = capsys.readouterr().out
    assert "1 depthwise convolution (conv1d): its parent uses its weight and never calls it" in report
    assert "converted  1 linear layer" in report


def test_the_report_on_mamba_says_what_runs(capsys):
    transformers = pytest.importorskip("transformers")
    model = transformers.MambaModel(transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1))
    tt.nn.convert(model.eval(), report=True)
    calls = []
    model.layers[0].mixer.conv1d.register_forward_hook(lambda *_: calls.append(1))
    model(torch.zeros(1, 3, dtype=torch.int64))
    assert ("converted  1 depthwise convolution" in capsys.readouterr().out) == bool(calls)


def test_an_mlps_gradient_follows_a_closure_that_changes():
    slope = 1.0
    activation = tt.epilogue(lambda acc: torch.tanh(acc * slope))
    mlp, x = tt.nn.MLP(16, 24, activation=activation, device=DEVICE), randn(10, 16, grad=True)
    with torch.no_grad():
        mlp(x)
    for slope in (2.0, 0.5):
        plain = nn.Sequential(mlp.fc1, nn.Identity(), mlp.fc2)
        plain[1].forward = lambda hidden, slope=slope: torch.tanh(hidden * slope)
        torch.testing.assert_close(result_and_gradients(mlp, x), result_and_gradients(plain, x))
