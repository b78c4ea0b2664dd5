"""The cost model's fit, on timings made up from known constants, and the configurations that it would time."""

import itertools
import json
from unittest import mock

import pytest
import torch

from bench.cost_model import cli, measure, timings
from bench.cost_model.configs import worth_timing
from bench.cost_model.fit import fit, held_out, judge
from bench.cost_model.products import KINDS, PLAIN, Product, products
from bench.suites.gemm import mid_sized_shapes
from tests.support import DEVICE
from triton_tiles.plans.product.cost_model import FITTED, estimate
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime import ptx
from triton_tiles.runtime.device import TARGETS, describe_device
from triton_tiles.runtime.execution import Executable

H100 = TARGETS["sm_90"]
TRUTH = FITTED._replace(fixup=0.3, fixup_kilo_element=0.015, ptx_step=1.4, multicast_fetch=0.7)


@pytest.fixture
def _with_inline_ptx(monkeypatch):
    """For tests that compile nothing."""
    monkeypatch.setattr(ptx, "AVAILABLE", True)


def made_up(count, family=PLAIN, truth=TRUTH):
    return [
        timings.Timing(x, 10.0, {config: estimate(H100, x.problem, config, truth) for config in worth_timing(x, 8)})
        for x in products(count, H100, [family])
    ]


def stored(path, found, triton):
    path.write_text(json.dumps(timings.as_json(found, {"triton": triton})))
    return path


@pytest.mark.usefixtures("_with_inline_ptx")
def test_a_fit_mends_the_choices_for_products_that_it_did_not_see():
    fitted, judges = held_out(made_up(21))
    assert not {x.product for x in fitted} & {x.product for x in judges}
    costs = fit(fitted)
    assert judge(judges, FITTED).fastest[1] < 0.97
    assert judge(judges, costs).fastest[1] > 0.975  # a plan with a workspace must win by 2.5%
    assert costs.multicast_fetch == pytest.approx(TRUTH.multicast_fetch, rel=0.03)
    assert costs.ptx_step == pytest.approx(TRUTH.ptx_step, rel=0.03)
    assert costs.kilo_operation == FITTED.kilo_operation


@pytest.mark.parametrize(
    ("family", "constant"),
    [
        ("loading-epilogues", "kilo_operation"),
        ("quantised", "kilo_weights_mxfp4"),
        ("block-fp8", "promoted_kilo_element"),
        ("grouped", "grouped_tile"),
    ],
)
def test_each_family_moves_a_constant_of_its_own(family, constant):
    guess = getattr(FITTED, constant)
    truth = FITTED._replace(**{constant: 4 * guess})
    costs = fit(made_up(4, PLAIN, truth) + made_up(5, family, truth))
    assert 2 * guess < getattr(costs, constant) < 5 * guess


def test_no_product_is_one_that_the_suite_judges_by():
    assert not {x.shape[-2:] for x in products(105, H100, [PLAIN])} & {shape[1:] for shape in mid_sized_shapes()}
    assert not {x.shape for x in products(14, H100)} & set(mid_sized_shapes())


@pytest.mark.usefixtures("_with_inline_ptx")
def test_every_kind_of_configuration_is_timed():
    configs = [x for each in products(15, H100, [PLAIN]) for x in worth_timing(each, 20)]
    assert {(x.swapped, x.multicast, x.stream_k) for x in configs} == set(itertools.product([False, True], repeat=3))


@pytest.mark.usefixtures("_with_inline_ptx")
def test_what_no_rule_offers_is_timed_too():
    configs = [x for each in products(5, H100) for x in worth_timing(each, 8)]
    assert {x.cluster_shape for x in configs} == {(1, 1), (2, 1), (1, 2), (2, 2)}
    assert all(any(getattr(x, name) > 1 for x in configs) for name in ("bands", "lockstep"))
    assert any(x.warp_mma for x in configs)


@pytest.mark.parametrize("has_ptx", [False, True])
def test_every_configuration_to_time_has_a_plan_and_the_default_is_first(has_ptx, monkeypatch):
    monkeypatch.setattr(ptx, "AVAILABLE", has_ptx)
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
    assert [len(x.ours) for x in timings.load(path).timings] == [2, 2]


def test_timings_are_stored_whole(tmp_path):
    (product,) = products(1, H100, ["grouped"])
    ours = {HopperConfig(128, 256, tail=(256, HopperConfig(64, 64))): 1.5, HopperConfig(128, 72, swapped=True): 2.25}
    timing = timings.Timing(product, 3.0, ours, {HopperConfig(64, 64): "wrong"})
    assert timings.load(stored(tmp_path / "timings.json", [timing], "3.10.0")) == ((3, 10), [timing])


def test_the_command_prints_constants_and_a_verdict_for_each_triton(tmp_path, capsys):
    older = stored(tmp_path / "older.json", made_up(7), "3.6.0")
    newer = stored(tmp_path / "newer.json", made_up(7, "grouped") + made_up(7, "block-fp8"), "3.9.0")
    with mock.patch.object(cli, "fit", return_value=TRUTH):
        assert cli.main(["fit", str(older), str(newer)]) == 0
    first, second = capsys.readouterr().out.split("FITTED_WITH_PTX = ")
    assert "On 2 timings of products that the fit did not see" in first
    assert "grouped (2)\n    the default when timed" in second
    with pytest.raises(SystemExit):
        cli.main(["fit", str(tmp_path / "absent.json")])
    assert "there are no timings at" in capsys.readouterr().err
