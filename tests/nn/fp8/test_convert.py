"""What `convert(precision="fp8")` chooses and says, and how the model then behaves among torch's other tools."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import triton_tiles as tt
from tests.nn.families import assert_agree, tiny, tokens, with_lora
from tests.nn.fp8.models import in_fp8, small
from tests.nn.twins import result_and_gradients
from tests.support import DEVICE, HAS_GPU, planning_for, randn, recording
from triton_tiles.ops.fp8 import recipe

assert_equal = lambda *pair: torch.testing.assert_close(*pair, rtol=0, atol=0)  # noqa: E731


def on_meta(family, **options):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **options)
        return transformers.AutoModelForCausalLM.from_config(config)


def gated_mlp(**options):
    return tt.nn.convert(tt.nn.GatedMLP(128, 128, device=DEVICE, **options), precision="fp8")


def casts(plans):
    return [launch for plan in plans for launch in plan.launches if "cast to fp8" in launch.why]


def test_the_report_names_what_stays_in_16_bits(capsys):
    sizes = {"hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 8, "shared_expert_intermediate_size": 1100}
    model = on_meta("qwen2_moe", **sizes)
    tt.nn.convert(model, precision="fp8", exclude=["*.o_proj"], report=True)
    assert [name.rpartition(".")[2] for name in in_fp8(model)] == ["q_proj", "k_proj", "v_proj", "experts"]
    lines = [line.strip().replace("model.layers.0.", "") for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith(("in fp8", "16 bits"))] == [
        "in fp8     3 linear layers",
        "in fp8     1 expert layer",
        "16 bits    1 linear layer (self_attn.o_proj): it is not converted",
        "16 bits    3 linear layers (mlp.shared_expert.gate_proj, ...): its widths are not multiples of 128",
        "16 bits    1 linear layer (mlp.shared_expert_gate): it is a router",
        "16 bits    1 linear layer (lm_head): it is a head",
    ]


def test_a_head_is_known_without_transformers():
    blocks = nn.ModuleList([nn.Sequential(nn.Linear(1024, 4096, device="meta"), nn.Linear(4096, 512, device="meta"))])
    ends = {"tokens": nn.Embedding(4096, 1024, device="meta"), "scores": nn.Linear(1024, 4096, device="meta")}
    assert in_fp8(tt.nn.convert(nn.ModuleDict({"blocks": blocks, **ends}), precision="fp8")) == ["blocks.0.0"]


def test_adapters_stay_in_16_bits_at_any_rank():
    model = with_lora(on_meta("llama"), r=1024, target_modules=["q_proj"], init_lora_weights=True)
    names = in_fp8(tt.nn.convert(model, precision="fp8"))
    assert len(names) == 7
    assert not any("lora" in name for name in names)


def test_it_warns_where_no_layer_gains():
    with pytest.warns(UserWarning, match="every layer stays in 16 bits: it is too small to gain; it is a head"):
        tt.nn.convert(tiny("llama"), precision="fp8")


@pytest.mark.usefixtures("any_width")
def test_only_weights_in_blocks_of_fp8_are_read_as_they_are():
    with pytest.warns(UserWarning, match="not as fp8 in blocks of 128 by 128"):
        tt.nn.convert(nn.Sequential(nn.Linear(128, 128)), quantize="int4", precision="fp8")


def test_a_refusal_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="precision is 'int8'"):
        tt.nn.convert(model, precision="int8")
    with (
        mock.patch("triton_tiles.nn.precision.check_card", side_effect=TypeError("old")),
        pytest.raises(TypeError, match="old"),
    ):
        tt.nn.convert(model, precision="fp8")
    assert type(model[0]) is nn.Linear


@pytest.mark.usefixtures("any_width")
class TestConverted:
    def test_a_pickle_and_a_second_convert_keep_it_and_revert_drops_it(self):
        plain = nn.Sequential(nn.Linear(128, 128, device=DEVICE))
        ours, x = tt.nn.convert(copy.deepcopy(plain), precision="fp8"), randn(3, 128)
        assert_equal(ours.state_dict(), plain.state_dict())
        assert_equal(tt.nn.convert(pickle.loads(pickle.dumps(ours)))(x), ours(x))
        assert not torch.allclose(ours(x), plain(x), atol=1e-3)
        assert_equal(tt.nn.revert(ours)(x), plain(x))
        assert not in_fp8(ours)

    def test_a_block_that_has_run_follows_the_change(self):
        mlp, x = tt.nn.GatedMLP(128, 128, device=DEVICE), randn(3, 128)
        before, fresh = mlp(x), tt.nn.convert(copy.deepcopy(mlp), precision="fp8")
        assert_equal(tt.nn.convert(mlp, precision="fp8")(x), fresh(x))
        assert not torch.equal(mlp(x), before)

    def test_no_cast_goes_stale(self):
        """Neither of these changes a parameter's version."""
        mlp, x = gated_mlp(), randn(3, 128, grad=True)
        mlp(x).sum().backward()
        torch.optim.AdamW(mlp.parameters(), lr=0.05, fused=True).step()
        mlp.up_proj.weight.data.neg_()
        fresh = gated_mlp()
        fresh.load_state_dict(mlp.state_dict())
        assert_equal(result_and_gradients(mlp, x), result_and_gradients(fresh, x))

    def test_each_matrix_is_cast_once_and_all_that_is_saved_is_fp8(self):
        mlp, saved = tt.nn.convert(tt.nn.GatedMLP(256, 512, dtype=torch.bfloat16), precision="fp8"), []
        x = torch.empty(384, 256, dtype=torch.bfloat16, requires_grad=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y)
        with planning_for("sm_90") as plans, hooks:
            mlp(x).backward(torch.empty_like(x))
        assert len(casts(plans)) == 5  # three weights, the input and the gradient. The products cast the rest.
        products = [launch.name for plan in plans for launch in plan.launches if "gemm" in launch.name]
        assert ["blockscaled" in name for name in products] == [True] * 6, products
        assert sum(y.nbytes for y in saved) < 1.04 * (384 * (256 + 2 * 512) + 3 * 256 * 512)

    @pytest.mark.parametrize("is_reentrant", [False, True])
    def test_checkpointing_gives_the_same_gradients(self, is_reentrant):
        mlp, x = gated_mlp(), randn(3, 128, grad=True)
        expected = torch.autograd.grad(mlp(x).sum(), [x, *mlp.parameters()])
        checkpoint(mlp, x, use_reentrant=is_reentrant).sum().backward()
        assert_equal([y.grad for y in (x, *mlp.parameters())], list(expected))

    def test_under_autocast_weights_are_cast_from_fp32_and_get_fp32_gradients(self):
        narrow = gated_mlp(dtype=torch.bfloat16)
        wide, x = copy.deepcopy(narrow).float(), randn(3, 128, dtype=torch.bfloat16)
        with torch.autocast(DEVICE, torch.bfloat16):
            y, *gradients = result_and_gradients(wide, x.float().requires_grad_())
        assert [z.dtype for z in (y, *gradients)] == [torch.bfloat16, *[torch.float32] * 4]
        expected = result_and_gradients(narrow, x.requires_grad_())
        torch.testing.assert_close([z.bfloat16() for z in (y, *gradients)], list(expected))

    @pytest.mark.parametrize("quantize", [None, "fp8"])
    def test_linear_layers_stay_in_fp8_when_compiled(self, quantize):
        model = tt.nn.convert(nn.Sequential(nn.Linear(128, 128, device=DEVICE)), quantize=quantize, precision="fp8")
        compiled = torch.compile(model, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
        x = randn(2, 3, 128, grad=True)
        torch.testing.assert_close(result_and_gradients(compiled, x), result_and_gradients(model, x))

    def test_generate_runs_in_16_bits(self):
        theirs = small("llama")
        ours, options = tt.nn.convert(copy.deepcopy(theirs), precision="fp8"), {"max_new_tokens": 2, "do_sample": False}
        with recording() as plans:
            assert_equal(ours.generate(tokens(1, 3), **options), theirs.generate(tokens(1, 3), **options))
        assert not casts(plans)

    def test_many_tokens_without_gradients_run_in_fp8(self):
        mlp = tt.nn.convert(tt.nn.GatedMLP(128, 128), precision="fp8")
        for module in (mlp, mlp.up_proj):
            for rows, expected in (
                (recipe.LEAST_ROWS_WITHOUT_GRADIENTS - 1, False),
                (recipe.LEAST_ROWS_WITHOUT_GRADIENTS, True),
            ):
                with torch.no_grad(), planning_for("sm_90") as plans:
                    module(torch.empty(rows, 128))
                assert bool(casts(plans)) == expected

    def test_lengths_that_share_a_recording(self):
        """The saved operands are padded to whole blocks of tokens, and what lies there must not be read."""
        mlp = gated_mlp()
        for length in (127, 113):
            x = randn(length, 128, grad=True)
            with mock.patch("triton_tiles.ops.common.replay.is_plain_eager", return_value=False):
                expected = result_and_gradients(mlp, x)
            torch.testing.assert_close(result_and_gradients(mlp, x), expected)

    def test_padding_shares_a_scale_with_real_tokens_only_in_the_weights_gradients(self):
        mlp, real = gated_mlp(), randn(3, 128)

        def with_padding(value):
            x = torch.cat([real, torch.full_like(real, value)]).requires_grad_()
            y = mlp(x)[:3]
            of_x, *of_weights = torch.autograd.grad(y.sum(), [x, *mlp.parameters()])
            return (y, of_x[:3]), of_weights

        of_tokens, of_weights = with_padding(0)
        for value in (1e15, torch.nan):
            assert_equal(with_padding(value)[0], of_tokens)
        assert_agree(with_padding(10)[1], of_weights, 0.01)

    def test_no_token_and_zeros(self):
        mlp = gated_mlp()
        for x in (randn(0, 128, grad=True), torch.zeros(2, 128, device=DEVICE, requires_grad=True)):
            assert not any(y.any() for y in result_and_gradients(mlp, x))

    @pytest.mark.parametrize("shape", [(100, 128), (128, 100)])
    def test_a_layer_that_is_pruned_afterwards_is_refused(self, shape):
        model = tt.nn.convert(nn.Sequential(nn.Linear(128, 128, bias=False, device=DEVICE)), precision="fp8")
        model[0].weight = nn.Parameter(randn(*shape))
        with pytest.raises(ValueError, match=f"now has {shape[1]} inputs and {shape[0]} outputs"):
            model(randn(2, shape[1], grad=True))

    def test_what_it_cannot_do_is_refused(self):
        mlp, x = gated_mlp(), randn(2, 128, grad=True)
        with pytest.raises(RuntimeError, match="a layer in fp8 has no second derivative"):
            torch.autograd.grad(mlp(x).sum(), x, create_graph=True)
        with pytest.raises(TypeError, match=r"not torch\.float64"):
            mlp.double()(x.double())
