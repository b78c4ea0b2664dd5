"""The cost model's fit, on timings made up from known constants, and the configurations that it would time."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
import torch

from bench.cost_model import cli, measure, timings
from bench.cost_model.configs import worth_timing
from bench.cost_model.fit import fit, held_out, judge
from bench.cost_model.products import KINDS, PLAIN, Product, products
from bench.suites.gemm import mid_sized_shapes
from tests.support import DEVICE
from triton_tiles.kernels.gemm.cluster import CLUSTER_SHAPES
from triton_tiles.plans.product.cost_model import FITTED, estimate
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.device import TARGETS, describe_device
from triton_tiles.runtime.execution import Executable

H100 = TARGETS["sm_90"]


def with_price(group, name, factor):
    prices = getattr(FITTED, group)
    return FITTED._replace(**{group: prices._replace(**{name: factor * getattr(prices, name)})})


TRUTH = with_price("storing", "transposed_bytes", 5)


def made_up(count, family=PLAIN, truth=TRUTH):
    return [
        timings.Timing(x, 10.0, {config: estimate(H100, x.problem, config, truth) for config in worth_timing(x, 8)})
        for x in products(count, H100, [family])
    ]


def stored(path, found):
    path.write_text(json.dumps(timings.as_json(found, {})))
    return path


def test_a_fit_mends_the_choices_for_products_that_it_did_not_see():
    fitted, judges = held_out(made_up(28))
    assert not {x.product for x in fitted} & {x.product for x in judges}
    costs = fit(fitted)
    assert judge(judges, FITTED).fastest[1] < 0.95
    assert judge(judges, costs).fastest[1] > 0.965  # a plan with a workspace, in inline PTX, must win by 3.5%
    assert costs.storing.transposed_bytes == pytest.approx(TRUTH.storing.transposed_bytes, rel=0.05)
    assert costs.dequantizing.int4 == FITTED.dequantizing.int4


@pytest.mark.parametrize(
    ("family", "group", "name"),
    [
        ("activations", "storing", "operations"),
        ("quantised", "dequantizing", "mxfp4"),
        ("block-fp8", "multiplying", "scaled_area"),
        ("grouped", "overheads", "tables"),
    ],
)
def test_each_family_moves_a_constant_of_its_own(family, group, name):
    truth = with_price(group, name, 4)
    costs = fit(made_up(4, PLAIN, truth) + made_up(5, family, truth))
    assert 2 < getattr(getattr(costs, group), name) / getattr(getattr(FITTED, group), name) < 5


def test_a_round_at_another_clock_and_one_stray_sample_change_no_ratio():
    times = np.outer([1, 1.2, 1, 0.9, 1.1], [10, 11, 20])
    times[2, 0] *= 3
    found = measure.without_drift(times)
    assert found / found[0] == pytest.approx([1, 1.1, 2])


def test_no_product_is_one_that_the_suite_judges_by():
    assert not {x.shape[-2:] for x in products(105, H100, [PLAIN])} & {shape[1:] for shape in mid_sized_shapes()}
    assert not {x.shape for x in products(14, H100)} & set(mid_sized_shapes())


def test_every_kind_of_configuration_is_timed():
    configs = [x for each in products(15, H100, [PLAIN]) for x in worth_timing(each, 20)]
    assert {(x.swapped, x.stream_k) for x in configs if x.multicasts} == set(itertools.product([False, True], repeat=2))
    assert {x.cluster for x in configs} == set(CLUSTER_SHAPES)
    assert {x.rows for x in configs} == {64, 128, 192, 256}


def test_every_configuration_to_time_has_a_plan_and_the_default_is_first():
    drawn = products(5, H100)
    assert {x.kind for x in drawn} == set(KINDS)
    for product in drawn:
        plans = {x: plan_gemm(product.job, x) for x in worth_timing(product, 8)}
        assert all(any(x.name in launch.why for launch in plan.launches) for x, plan in plans.items())
        first, default = next(iter(plans.values())), plan_gemm(product.job)
        assert [x.name for x in first.launches] == [x.name for x in default.launches]


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_passes_a_right_result_and_lists_a_wrong_one(kind):
    device = torch.device(DEVICE)
    product = Product((2,) * kind.startswith("grouped") + (16, 128, 128), kind, describe_device(device))
    right = Executable(plan_gemm(product.job), device)
    runs = {"right": right, "wrong": lambda operands: [1.03 * x for x in right(operands)]}
    assert list(measure.failures(product, runs, product.race.inputs(DEVICE))) == ["wrong"]


@pytest.mark.hopper
def test_measuring_stores_a_time_for_each_configuration(tmp_path):
    options = ["--families", "few-tokens", "quantised", "--products", "1", "--configs", "2", "--output", str(tmp_path)]
    assert cli.main(["measure", *options]) == 0
    (path,) = tmp_path.glob("*.partial.json")
    assert [len(x.ours) for x in timings.load(path)] == [2, 2]


def test_timings_are_stored_whole(tmp_path):
    (product,) = products(1, H100, ["grouped"])
    ours = {HopperConfig(128, 256, tail=(256, HopperConfig(64, 64))): 1.5, HopperConfig(128, 72, swapped=True): 2.25}
    timing = timings.Timing(product, 3.0, ours, {HopperConfig(64, 64): "wrong"})
    assert timings.load(stored(tmp_path / "timings.json", [timing])) == [timing]


def test_the_command_prints_constants_and_a_verdict_for_each_family(tmp_path, capsys):
    plain = stored(tmp_path / "plain.json", made_up(7))
    grouped = stored(tmp_path / "grouped.json", made_up(7, "grouped"))
    with mock.patch.object(cli, "fit", return_value=TRUTH):
        assert cli.main(["fit", str(plain), str(grouped)]) == 0
    printed = capsys.readouterr().out
    assert f"    {TRUTH.storing}," in printed
    assert "On 4 timings of products that the fit did not see" in printed
    assert "grouped (2)" in printed
    with pytest.raises(SystemExit):
        cli.main(["fit", str(tmp_path / "absent.json")])
    assert "there are no timings at" in capsys.readouterr().err
