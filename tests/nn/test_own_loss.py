"""`convert(fuse_loss=True)` on models in plain torch that compute their own loss, against the same unconverted."""

import copy
import dataclasses
import pickle
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import triton_tiles as tt
from tests.support import DEVICE, kernels_of, recording
from triton_tiles.integrations.heads import name_of_head
from triton_tiles.integrations.loss import fuse_losses

pytestmark = pytest.mark.filterwarnings("error:the loss of", "error:fuse_loss")

CLASSES = 50


class CastLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.type_as(x), None if self.bias is None else self.bias.to(x.dtype))


class AdaptedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) + F.linear(F.linear(x, self.weight[:4]), self.weight[:, :4])


class MatmulLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Backbone(nn.Module):
    """The head is neither the last layer that is made, nor the widest."""

    def __init__(self, head=nn.Linear):
        super().__init__()
        self.head, self.embedding = head(16, CLASSES), nn.Embedding(CLASSES, 16)
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.to(DEVICE)

    def hidden(self, tokens):
        return self.layers(self.embedding(tokens))


class GPT(Backbone):
    def forward(self, tokens, targets=None):
        logits = self.head(self.hidden(tokens))
        if targets is None:
            return logits[:, [-1]], None
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


def mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


class CappedGPT(Backbone):
    def forward(self, tokens, targets=None):
        logits = self.head(self.hidden(tokens))[..., : CLASSES - 2].float()
        logits = 1.5 * torch.tanh(logits / 1.5)
        return logits if targets is None else mean_loss(logits, targets)


class Packing(Backbone):
    """Has a learned scale and a loss module, and returns what `pack` makes of its logits and its loss."""

    def __init__(self, pack):
        super().__init__()
        self.pack, self.criterion = pack, nn.CrossEntropyLoss(ignore_index=-1)
        self.scale = nn.Parameter(torch.tensor(0.5, device=DEVICE))

    def forward(self, tokens, targets):
        logits = self.scale.exp() * self.head(self.hidden(tokens))
        return self.pack(logits, self.criterion(logits.permute(0, 2, 1), targets))


def batch():
    tokens = torch.randint(CLASSES - 2, (2, 6), device=DEVICE)
    return tokens, tokens.roll(1).index_fill(1, torch.tensor([2], device=DEVICE), -1)


def fused_twin(model):
    twin = copy.deepcopy(model)
    assert fuse_losses(twin, ()) == "fused"
    return twin


def assert_same_training(ours, theirs, loss_of=lambda result: result[1], fuses=True, tolerance=1e-4):
    """Returns both results."""
    arguments = batch()
    with recording() as plans:
        results = [model(*arguments) for model in (ours, theirs)]
    assert ("sum_losses" in kernels_of(plans)) == fuses
    losses = [loss_of(result) for result in results]
    torch.testing.assert_close(*losses, rtol=tolerance, atol=0)
    gradients = [
        torch.autograd.grad(3 * loss, list(model.parameters()), materialize_grads=True)
        for loss, model in zip(losses, (ours, theirs), strict=True)
    ]
    for mine, its in zip(*gradients, strict=True):
        assert (mine - its).norm() <= tolerance * its.norm()
    return results


@pytest.mark.filterwarnings("ignore:convert left")
@pytest.mark.parametrize("head", [nn.Linear, CastLinear])
def test_convert_fuses_a_gpts_loss_and_it_survives_a_pickle_until_revert(head):
    model = GPT(head)
    model.head.weight = model.embedding.weight
    converted = pickle.loads(pickle.dumps(tt.nn.convert(copy.deepcopy(model), fuse_loss=True)))
    assert assert_same_training(converted, model)[0][0] is None
    assert type(tt.nn.revert(converted)) is GPT
    assert vars(converted).keys() == vars(model).keys()


@pytest.mark.parametrize("how", ["autocast", "fp32 head in a bf16 model"])
def test_a_cast_weight_with_sliced_and_capped_logits(how):
    model = CappedGPT(CastLinear)
    if how != "autocast":
        model.bfloat16().head.float()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=how == "autocast"):
        assert_same_training(fused_twin(model), model, lambda loss: loss, tolerance=0.03)


@pytest.mark.parametrize("kind", [GPT, CappedGPT])
def test_calls_without_targets_and_in_eval_mode_are_as_before(kind):
    model, (tokens, targets) = kind(), batch()
    twin = fused_twin(model)
    torch.testing.assert_close(twin(tokens), model(tokens), rtol=0, atol=0)
    torch.testing.assert_close(twin.eval()(tokens, targets), model(tokens, targets), rtol=0, atol=0)


def scaled_in_place(logits, targets):
    logits /= 3
    logits.mul_(2)
    return mean_loss(logits, targets)


def scaled_behind_a_view(logits, targets):
    rows = logits.flatten(0, 1)
    logits *= 3
    return F.cross_entropy(rows, targets.flatten(), ignore_index=-1)


ENDINGS = {
    "in place": scaled_in_place,
    "a shift before a cap": lambda z, y: mean_loss(3 * torch.sigmoid((z.type(torch.float32) + 1).div(0.5)) - 2, y),
    "a mask": lambda z, y: F.cross_entropy(torch.div(z, 2)[y >= 0], y[y >= 0]),
    "the last token": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "one sample": lambda z, y: F.cross_entropy(z[:1].squeeze(0), y[0], ignore_index=-1),
    "movedim": lambda z, y: F.cross_entropy(z.movedim(-1, 1), y, ignore_index=-1),
}


class Ending(Backbone):
    def __init__(self, ending):
        super().__init__()
        self.ending = ending

    def forward(self, tokens, targets):
        return None, self.ending(self.head(self.hidden(tokens)), targets, F.cross_entropy)


@pytest.mark.parametrize("name", ENDINGS)
def test_other_ways_from_the_head_to_the_loss(name):
    model = Ending(lambda logits, targets, _: ENDINGS[name](logits, targets))
    assert_same_training(fused_twin(model), model)


def test_a_change_in_place_reaches_an_earlier_view():
    model = Ending(lambda logits, targets, _: scaled_behind_a_view(logits, targets))
    with pytest.warns(UserWarning, match="its logits are needed"):
        assert_same_training(fused_twin(model), model, fuses=False)


def test_the_report_does_not_blame_the_user_for_the_deferred_head(capsys):
    model = tt.nn.convert(GPT(), fuse_loss=True)
    model(*batch())
    tt.nn.convert(model, fuse_loss=True, report=True)
    assert "calls the head of the fused loss" in capsys.readouterr().out


class Pair(NamedTuple):
    logits: Any
    loss: Any


@dataclasses.dataclass(frozen=True)
class Record:
    logits: Any
    loss: Any


@pytest.mark.parametrize("pack", [Pair, Record])
def test_a_results_logits_are_none(pack):
    model = Packing(pack)
    ours, _ = assert_same_training(fused_twin(model), model, lambda result: result.loss)
    assert type(ours) is pack
    assert ours.logits is None


def test_logits_that_the_model_keeps_are_computed_before_the_weight_changes():
    kept = []
    model = Packing(lambda logits, loss: (kept.append(logits), loss))
    twin = fused_twin(model)
    with pytest.warns(UserWarning, match="needed, by something that keeps them"):
        assert_same_training(twin, model)
    twin.head.weight.data.zero_()
    torch.testing.assert_close(kept[0].detach(), kept[1])


class Regularized(nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt = GPT()

    def forward(self, tokens, targets):
        logits, loss = self.gpt(tokens, targets)
        return logits, loss + logits.square().mean()


def test_an_outer_module_gets_the_logits_that_it_uses():
    model = Regularized()
    with pytest.warns(UserWarning, match="needed, by square"):
        torch.testing.assert_close(*assert_same_training(fused_twin(model), model))


@pytest.mark.parametrize(("head", "reason"), [(AdaptedLinear, "needed, by"), (MatmulLinear, "does not call F.linear")])
def test_a_subclass_that_does_more_gives_its_own_logits(head, reason):
    model = GPT(head)
    with pytest.warns(UserWarning, match=reason):
        torch.testing.assert_close(*assert_same_training(fused_twin(model), model, fuses=False))


class Classifier(nn.Module):
    """With no embedding and no list of layers, it is a block as well."""

    def __init__(self):
        super().__init__()
        self.norm, self.hidden, self.out = nn.LayerNorm(6), nn.Linear(6, 64), nn.Linear(64, CLASSES)
        self.to(DEVICE)

    def forward(self, tokens, targets):
        logits = self.out(F.relu(self.hidden(self.norm(tokens.float()))))
        return logits, F.cross_entropy(logits, targets[:, 0])


def test_a_model_that_is_a_block_too():
    model = Classifier()
    converted = tt.nn.convert(copy.deepcopy(model), fuse_loss=True)
    torch.testing.assert_close(*assert_same_training(converted.eval(), model, fuses=False))
    assert assert_same_training(converted.train(), model)[0][0] is None


class Checkpointed(Backbone):
    def forward(self, tokens, targets):
        return None, checkpoint(lambda x: mean_loss(self.head(x), targets), self.hidden(tokens), use_reentrant=False)


def test_a_head_under_a_checkpoint_is_left():
    model = Checkpointed()
    with pytest.warns(UserWarning, match="under a checkpoint"):
        assert_same_training(fused_twin(model), model, fuses=False)


class WithoutLoss(Backbone):
    def forward(self, tokens):
        return self.head(self.hidden(tokens))


class Inheriting(WithoutLoss):
    def forward(self, tokens, targets):
        return mean_loss(super().forward(tokens), targets)


def test_which_layer_is_the_head():
    models = [Inheriting(), Regularized(), WithoutLoss(), nn.Sequential(nn.Linear(2, 2), nn.CrossEntropyLoss())]
    assert [name_of_head(model) for model in models] == ["head", "gpt.head", None, None]
    model = GPT()
    assert fuse_losses(model, {model.head}).startswith("skipped")
    assert type(model) is GPT


@pytest.mark.parametrize("head", [nn.Linear, CastLinear])
def test_compile_keeps_the_loss_fused(head):
    torch.compiler.reset()
    model = GPT(head)
    compiled = torch.compile(fused_twin(model), backend="aot_eager", fullgraph=True)
    assert assert_same_training(compiled, model)[0][0] is None
    tokens, _ = batch()
    torch.testing.assert_close(compiled(tokens), model(tokens))
