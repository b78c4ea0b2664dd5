"""The checks of `python -m bench.lanes`, one by one."""

import json
import shutil

import pytest

from bench.lanes import attention, casts, copies, counters, owners

pytestmark = pytest.mark.gpu


def assert_passed(figures):
    assert figures["passed"], json.dumps(figures, indent=1)


@pytest.mark.parametrize("name", owners.PORTABLE)
def test_loads(name):
    assert_passed(owners.check_loads(name))


@pytest.mark.parametrize(
    "name", [*owners.PORTABLE, *(pytest.param(n, marks=pytest.mark.hopper) for n in owners.HOPPER)]
)
def test_accumulators(name):
    assert_passed(owners.check_accumulators(name))


@pytest.mark.parametrize("name", attention.CASES)
def test_attention(name):
    assert_passed(attention.check_attention(name))


@pytest.mark.hopper
@pytest.mark.parametrize("name", casts.CASES)
def test_casts(name):
    assert_passed(casts.check_cast(name))


@pytest.mark.parametrize("name", copies.MAPS)
def test_tile_copy(name):
    assert_passed(copies.check_copy(name))


def test_a_wrong_map_copies_correctly_and_is_caught():
    assert_passed(copies.check_wrong_map("strip-mined, 16 bytes"))


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_counters():
    for figures in counters.check_counters(timeout=300).values():
        assert_passed(figures)
