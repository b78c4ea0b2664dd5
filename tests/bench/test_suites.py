"""Each suite's cases at small sizes on the CPU, with the ops written in plain torch."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from bench import gpt2_block, operands
from bench.catalogue import named_suite
from bench.inductor import Compiled
from bench.suite import find_suites
from bench.suites import copies, first_call, fused, gemm, gpt2, heads, host, loss


def linear(x, weight, bias=None, *, epilogue=lambda acc: acc, args=()):
    weights = weight if isinstance(weight, tuple) else (weight,)
    products = [F.linear(x.float(), w.float(), None if bias is None else bias.float()) for w in weights]
    results = epilogue(*products, *args)
    if isinstance(results, tuple):
        return tuple(y.to(x.dtype) if y.ndim == 2 else y for y in results)
    return results.to(x.dtype)


STAND_IN = SimpleNamespace(
    linear=linear,
    matmul=lambda a, b: (a.double() @ b.double()).to(a.dtype),
    epilogue=lambda function: function,
    epilogues=SimpleNamespace(gelu=F.gelu, swiglu=lambda gate, up: F.silu(gate) * up),
    copy=torch.Tensor.contiguous,
    pack=lambda x, by: torch.stack(x.split(by, dim=1)),
    layouts=SimpleNamespace(ColumnMajorInterleaved=int),
)


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    for module in (copies, first_call, fused, gemm, gpt2, heads, host, operands):
        monkeypatch.setattr(module, "tt", STAND_IN)
    monkeypatch.setattr(Compiled, "_compiled", property(lambda self: self._function))
    torch.manual_seed(0)
    yield
    operands.as_epilogue.cache_clear()


def run_all(race):
    race.check("cpu")
    inputs = race.inputs("cpu")
    return {name: race.run(contender, *inputs) for name, contender in race.contenders().items()}


def test_case_names_are_unique_within_each_suite():
    for suite in find_suites("bench.suites").values():
        assert len({case.name for case in suite.cases}) == len(suite.cases) > 0


@pytest.mark.parametrize(
    ("make", "strides"),
    [(gemm.forward, [(40, 1), (1, 40)]), (gemm.dgrad, [(24, 1), (40, 1)]), (gemm.wgrad, [(1, 24), (40, 1)])],
)
def test_dense_layouts_are_those_of_a_linear_layer(make, strides):
    race = gemm.product((16, 24, 40), make.__name__, make)
    assert [x.stride() for x in race.inputs("cpu")] == strides
    assert race.check("cpu")


def test_mid_sized_shapes_are_seeded_and_half_are_on_whole_tiles():
    shapes = gemm.mid_sized_shapes()
    assert shapes == gemm.mid_sized_shapes(90)[:60]
    assert not set(shapes) & set(gemm.mid_sized_shapes(500, seed=1))
    assert all(50 <= m <= 5000 and n % 8 == k % 8 == 0 for m, n, k in shapes)
    assert sum(n % 128 == k % 128 == 0 for _, n, k in shapes) == 30


def test_mid_sized_cases_share_the_layouts_and_keep_their_rows_aligned():
    cases = named_suite("bench.suites", "mid-sized").cases
    assert Counter(case.name.split()[1] for case in cases) == {"forward": 20, "dgrad": 20, "wgrad": 20}
    assert all(max(x.stride()) % 8 == 0 for case in cases for x in case.inputs("meta"))


@pytest.mark.parametrize("name", gemm.TYPES)
def test_types_set_and_restore_the_precision(name):
    race = gemm.product((2, 16, 24, 40), name)
    assert run_all(race)["ours"][0].dtype == gemm.TYPES[name]
    with race.setting():
        assert torch.backends.cuda.matmul.allow_tf32 == (name == "tf32")
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_shape_of_the_users_own_can_be_autotuned():
    (case,) = named_suite("bench.suites", "16x24x40-autotuned").cases
    assert [x.shape for x in case.race.inputs("cpu")] == [(16, 40), (40, 24)]
    assert named_suite("bench.suites", "16x24") is named_suite("bench.suites", "0x24x40") is None


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fusion", fused.FUSIONS, ids=lambda fusion: fusion.name)
def test_fused_contenders_agree(fusion, backward):
    results = run_all(fused.race(fusion, (48, 24, 40), backward))
    assert len(results["ours"]) == len(fusion.results) + backward * (2 + len(fusion.operands))
    products = [(48, 24), (48, 40), (24, 40)] if backward else [(48, 24)]
    assert [y.shape for y in results["bare GEMM"]] == products * (2 if fusion.name == "swiglu" else 1)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("normalizes", [False, True])
def test_heads_contenders_agree_and_the_tables_get_no_gradient(normalizes, backward):
    results = run_all(heads.race((48, 32, 40), 16, normalizes, backward))
    products = [(48, 32), (48, 40), (32, 40)] if backward else [(48, 32)]
    assert [y.shape for y in results["ours"]] == products + [(16,)] * (normalizes and backward)
    assert [y.shape for y in results["bare GEMM"]] == products


@pytest.mark.parametrize(("reduction", "shape"), [("mean", ()), ("none", (32,))])
def test_loss_contenders_agree(reduction, shape):
    race = replace(loss.race(32, 50, 16, reduction), beside={})  # Liger needs a GPU
    assert [y.shape for y in run_all(race)["ours"]] == [shape, (32, 16), (50, 16)]


def test_log_probs_contenders_agree():
    results = run_all(loss.log_probs_race(32, 50, 16))
    assert [y.shape for y in results["ours"]] == [(32,), (32,), (32, 16), (50, 16)]
    assert [y.shape for y in results["three bare products"]] == [(32, 16), (50, 16)]


@pytest.mark.parametrize(
    "race",
    [
        copies.permutation("odd", (7, 9), (1, 0), torch.bfloat16),
        copies.permutation("image", (2, 4, 4, 3), (0, 3, 1, 2), torch.uint8),
        copies.interleave(6, 64, by=32),
    ],
    ids=lambda race: race.name,
)
def test_copy_contenders_all_move_the_same_bytes(race):
    assert len({y.nbytes for (y,) in run_all(race).values()}) == 1


@pytest.mark.parametrize("race", host.SUITES[0].cases, ids=lambda race: race.name)
def test_host_contenders_agree(race):
    assert len(race.check("cpu")) == (4 if "backward" in race.name else 1)


@pytest.mark.parametrize("backward", [False, True])
def test_a_first_call_is_checked(backward, monkeypatch):
    assert set(first_call.time_first_call("cpu", 32, backward)) == {"import", "call"}
    monkeypatch.setattr(STAND_IN, "linear", lambda *args, **kwargs: -linear(*args, **kwargs))
    with pytest.raises(Exception, match="our result 0 is off"):
        first_call.time_first_call("cpu", 32, backward)


def test_a_recorded_block_reproduces_the_models_own_gradients(monkeypatch, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 24))
    monkeypatch.setattr(gpt2_block, "download_and_record", lambda: gpt2_block.record(model, tokens, block=1))
    layers = gpt2_block.load(tmp_path / "block.pt")
    model(tokens, labels=tokens).loss.backward()

    for name, recorded in layers.items():
        race = replace(gpt2.race(name), inputs=lambda device, recorded=recorded: recorded)
        _, _, weight_gradient, _ = run_all(race)["ours"]
        expected = model.get_parameter(f"transformer.h.1.{name}.weight").grad.t()
        torch.testing.assert_close(weight_gradient.float(), expected, rtol=0, atol=0.02 * expected.abs().max())
