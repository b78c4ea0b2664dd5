"""Diffusion transformers: sequences that are joined and cut again, and a modulation for each sample."""

import pytest
import torch
import torch.nn.functional as F

from tests.nn.families import assert_agree, fused_steps
from tests.nn.test_own_models import WIDTH, Bare, norm, reason, twins
from tests.support import DEVICE, randn
from triton_tiles.nn.precompile import can_rehearse
from triton_tiles.ops.branch import views


def assert_alike(ours, theirs, run):
    found, expected = [], []
    for model, results in ((ours, found), (theirs, expected)):
        torch.manual_seed(1)
        y = run(model)
        results += [y, *torch.autograd.grad(y, [*model.parameters()], torch.randn_like(y), materialize_grads=True)]
    assert_agree(found, expected)


def test_flux_is_fused_whole_and_traced_once_for_all_lengths():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 8}
    sizes |= {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    ours, theirs = twins(diffusers.FluxTransformer2DModel(**sizes))
    for batch, patches, words in ((2, 4, 3), (1, 3, 5)):
        inputs = randn(batch, patches, 8), randn(batch, words, 8), randn(batch, 8), randn(batch).sigmoid() / 1000
        positions = randn(patches, 3), randn(words, 3)
        assert_alike(ours, theirs, lambda model: model(*inputs, *positions).sample)  # noqa: B023
    (double,), (single,) = ours.transformer_blocks, ours.single_transformer_blocks
    assert set(double._traces.latest.unfused) == {"silu", "cat", "attention"}, reason(double)
    assert fused_steps(single) == "norm 4 | 1", reason(single)
    assert double._traces.count == single._traces.count == 1


class Joining(Bare):
    def forward(self, x, text, table):
        return self.body(self, torch.cat([text, x], dim=1), text.shape[1], table)


def by_slices(s, joined, words, table):
    y = (norm(joined) @ s.a).tanh() * table
    return torch.cat([y[:, words:].cumsum(1), y[:, :words].cumsum(1)], 1)


def by_split(s, joined, words, table):
    text, x = (joined @ s.a).tanh().split([words, joined.shape[1] - words], 1)
    return torch.cat([(x @ s.b).sin(), text], 1)


@pytest.mark.parametrize("body", [by_slices, by_split])
@pytest.mark.parametrize("first", [(4, 3), (4, 4)], ids=str)
def test_joined_sequences_are_cut_where_each_call_joined_them(body, first):
    ours, theirs = twins(Joining(body))
    for tokens, words in (first, (3, 6)):
        inputs = randn(2, tokens, WIDTH), randn(2, words, WIDTH), randn(tokens + words, WIDTH)
        assert_alike(ours, theirs, lambda model: model(*inputs))  # noqa: B023
        assert fused_steps(ours), reason(ours)


def test_a_tensor_that_has_the_joined_length_by_chance_may_have_another():
    ours, theirs = twins(Joining(by_split))
    for length in (7, 9):
        inputs = randn(2, 4, WIDTH), randn(2, 3, WIDTH), randn(length, WIDTH)
        assert_alike(ours, theirs, lambda model: model(*inputs))  # noqa: B023
        assert fused_steps(ours), reason(ours)


def test_a_cut_elsewhere_is_not_traced():
    ours, theirs = twins(Joining(lambda s, joined, words, table: (joined @ s.a).tanh()[:, table.shape[0] :]))
    inputs = randn(2, 4, WIDTH), randn(2, 3, WIDTH), torch.ones(5, WIDTH, device=DEVICE)
    assert_alike(ours, theirs, lambda model: model(*inputs))
    assert "slices by the number of tokens" in reason(ours)


def test_dit_is_fused_whole_with_its_table_of_labels():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 4}
    ours, theirs = twins(diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4).eval())
    inputs = randn(2, 4, 4, 4), torch.tensor([1, 2], device=DEVICE), torch.tensor([3, 0], device=DEVICE)
    with torch.backends.cudnn.flags(enabled=False):  # it would use TF32
        assert_alike(ours, theirs, lambda model: model(*inputs).sample)
    assert fused_steps(block := ours.transformer_blocks[0]).endswith("norm 3 | 1 | norm 1 1"), reason(block)


def test_only_diffusers_own_attention_processors_are_rehearsed():
    attention = pytest.importorskip("diffusers.models.attention_processor").Attention(WIDTH)
    assert can_rehearse(attention)
    attention.set_processor(type("Recording", (type(attention.processor),), {"__module__": __name__})())
    assert not can_rehearse(attention)


def with_a_prefix(s, x, table):
    prefix, patches = (x @ s.a).tanh().split((x.shape[1] - table.shape[0], table.shape[0]), dim=1)
    return norm(torch.cat([prefix, (patches * table).sin()], dim=1)) @ s.b


class WithAnother(Bare):
    def forward(self, x, other):
        return self.body(self, x, other)


def test_a_table_may_cover_all_tokens_but_a_prefix():
    """As DINOv3's does. Without a prefix the block is traced again."""
    ours, theirs = twins(WithAnother(with_a_prefix))
    for tokens, patches, traces in ((5, 4, 1), (7, 3, 1), (3, 3, 2)):
        inputs = randn(2, tokens, WIDTH), randn(patches, WIDTH)
        assert_alike(ours, theirs, lambda model: model(*inputs))  # noqa: B023
        assert ours._traces.count == traces
        assert fused_steps(ours) == ("1 | norm | norm 1" if traces == 1 else None), reason(ours)


def test_cross_attention_by_torchs_function():
    def attend(s, x, text):
        return F.scaled_dot_product_attention((x @ s.a).tanh(), (text @ s.b).tanh(), text)

    ours, theirs = twins(WithAnother(attend))
    for tokens, words in ((3, 4), (5, 3)):
        inputs = randn(2, tokens, WIDTH), randn(2, words, WIDTH)
        assert_alike(ours, theirs, lambda model: model(*inputs))  # noqa: B023
    assert (fused_steps(ours), ours._traces.count) == ("1 | 1", 1), reason(ours)


def test_a_short_axis_is_fixed_if_the_forward_needs_it_so():
    def modulated(s, x, modulations):
        scale, shift = modulations.chunk(2, dim=1)
        return (norm(x) * scale + shift) @ s.a

    ours, theirs = twins(WithAnother(modulated))
    for batch, tokens in ((2, 3), (3, 4)):
        inputs = randn(batch, tokens, WIDTH), randn(batch, 2, WIDTH)
        assert_alike(ours, theirs, lambda model: model(*inputs))  # noqa: B023
    assert (fused_steps(ours), ours._traces.count) == ("norm 1", 1), reason(ours)


def modulated_mlp(s, x, condition):
    shift, scale, gate = condition[:, None].chunk(3, -1)
    hidden = F.gelu(F.linear(norm(x) * s.bias * (1 + scale) + shift, s.a, s.bias))
    return x + gate * F.linear(hidden, s.b, s.bias)


def modulated_pair(s, x, condition):
    """Between two products, and with one number for each sample."""
    return (F.silu(x @ s.a * condition[:, None, :1]) * (x @ s.b + condition[:, None, :WIDTH])) @ s.stacked[0]


@pytest.mark.parametrize("body", [modulated_mlp, modulated_pair])
def test_a_modulation_is_not_copied_to_each_token(body, monkeypatch):
    """Products run sample by sample where those fill their tiles, and otherwise leave the rest to a second kernel."""
    monkeypatch.setattr(views, "_copy_in_groups", None)
    ours, theirs = twins(WithAnother(body))
    for batch, tokens in ((2, 3), (2, 128), (1, 20), (3, 1), (1, 1), (3, 7)):
        inputs = randn(batch, tokens, WIDTH, grad=True), randn(batch, 3 * WIDTH, grad=True)
        found, expected = ([y := x(*inputs), *gradients(y, x, inputs)] for x in (ours, theirs))
        assert_agree(found, expected)
    assert len(ours._traces.latest.branches) == 1


def gradients(y, model, inputs, **options):
    return torch.autograd.grad(y.square().sum(), [*inputs, *model.parameters()], materialize_grads=True, **options)


def test_a_modulations_second_derivative():
    inputs, results = (randn(2, 3, WIDTH, grad=True), randn(2, 3 * WIDTH, grad=True)), []
    for model in twins(WithAnother(modulated_mlp)):
        _, of_condition, *_ = gradients(model(*inputs), model, inputs, create_graph=True)
        results.append(gradients(of_condition, model, inputs))
    assert_agree(*results)


def test_each_sample_has_its_own_dropout_mask():
    ours, _ = twins(WithAnother(lambda s, x, gate: F.dropout(x @ s.a, 0.5) * gate[:, None]))
    x, gate = randn(1, 4, WIDTH).expand(2, -1, -1), torch.ones(2, WIDTH, device=DEVICE, requires_grad=True)
    y = ours(x, gate)
    assert fused_steps(ours) == "1"
    assert 0.3 < ((y[0] == 0) != (y[1] == 0)).float().mean() < 0.7
    torch.testing.assert_close(torch.autograd.grad(y.sum(), gate)[0], y.sum(1))
