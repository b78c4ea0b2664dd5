"""The models suites, with tiny networks on the CPU."""

import time
from functools import partial

import pytest
import torch

import triton_tiles as tt
from bench import accuracy, networks, timing
from bench.suites import models
from tests.support import recording

pytest.importorskip("transformers")
pytest.importorskip("timm")

TINY = {
    "gpt2": partial(networks.gpt2, 2, 8, n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0),
    "llama": partial(networks.llama_mlp, 8, 32, 48),
    "convnext": partial(
        networks.classifier, "convnext_tiny", 1, 32, depths=(0, 0, 1, 0), dims=(8,) * 4, ls_init_value=0.1
    ),
}


@pytest.fixture(autouse=True)
def _no_gpu_needed(monkeypatch):
    def wall_time(work, repeats=1):
        start = time.perf_counter()
        work()
        return 1e6 * (time.perf_counter() - start)

    monkeypatch.setattr(timing, "_gpu_time", wall_time)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(models, "STEP_ROUNDS", 1)
    monkeypatch.setattr(timing, "keep_gpu_waiting", lambda microseconds: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(models, "peak_bytes", lambda step: 2**30)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_a_case_is_warmed_checked_and_measured(name, training):
    case = models.ModelRace(name, TINY[name], training, compiled=False, device="cpu")
    case.warm_ups()["compile"]()
    contest = models._warmed[name]
    with recording() as plans:
        contest.peer.step()
        assert not plans
        contest.ours.step()
        assert plans
    before = [parameter.clone() for parameter in contest.workload.model.parameters()]
    assert 0 < max(errors["torch"] for errors in case.measure().errors) < 0.05
    assert all(map(torch.equal, before, contest.workload.model.parameters())) != training


def test_a_wrong_model_is_not_timed(monkeypatch):
    monkeypatch.setattr(tt.nn.Linear, "forward", lambda self, x: 1.2 * tt.linear(x, self.weight, self.bias))
    with pytest.raises(accuracy.WrongResultError, match="our results are off"):
        models.ModelRace("gpt2", TINY["gpt2"], training=False, compiled=False, device="cpu").measure()


def test_wrong_filter_gradients_do_not_hide_behind_large_matrices():
    truths = [torch.randn(64, 64), 1e-3 * torch.randn(8, 1, 3, 3)]
    references = [truth.bfloat16() for truth in truths]
    assert len(accuracy.check_model(references, references, truths)) == 2
    with pytest.raises(accuracy.WrongResultError, match=r"like \(8, 1, 3, 3\)"):
        accuracy.check_model([references[0], 0 * references[1]], references, truths)
