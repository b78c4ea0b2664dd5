"""The comparison of training in fp8 and in bf16, at a tiny size."""

import pytest
import torch

from bench import convergence
from bench.convergence import Curve, Setup
from tests.support import DEVICE

pytest.importorskip("transformers")


def test_every_run_gets_a_curve_and_only_another_seed_starts_elsewhere(tmp_path):
    setup = Setup(1, 32, 32, 16, 272, batch=1, length=8, steps=2, evaluations=2, held_out_batches=1)
    *_, result = convergence.compare(convergence.source_files()[:3], setup, DEVICE)
    bf16, fp8, other = (curve["losses"] for curve in result["curves"].values())
    assert fp8 == pytest.approx(bf16, rel=0.005)
    assert other != bf16
    assert result["curves"]["bf16"]["unconverted_loss"] == pytest.approx(bf16[-1], rel=0.005)
    convergence.plot(result["curves"], tmp_path / "curves.png")
    assert (tmp_path / "curves.png").stat().st_size


def test_no_window_comes_again_until_all_have_come():
    batches = convergence.batches_of(torch.arange(26), Setup(batch=2, length=4), 4)
    assert sorted(batches[:3].flatten().tolist()) == list(range(24))


def test_the_time_to_a_loss_is_interpolated():
    assert Curve([100, 200, 300], [4.0, 3.0, 2.0], 2.0, step_ms=10).seconds_to(2.5) == pytest.approx(2.5)
