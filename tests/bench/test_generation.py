"""The generation suite, on a tiny model and in this process."""

from argparse import Namespace
from dataclasses import replace

import pytest
import torch

from bench import inductor
from bench.generation import process, run
from bench.generation.cases import OverlappingWeights
from bench.results import Row
from bench.suites.generation import CASES
from bench.workers import Outcome
from tests.integrations.generation.conftest import captures  # noqa: F401 - a fixture
from tests.support import DEVICE
from triton_tiles.integrations.generation.step import DecodeStep

transformers = pytest.importorskip("transformers")

CASE = replace(CASES[0], prompt=4, new_tokens=3)


class WorkerHere:
    def __init__(self, setup, timeout, serve):
        self.contender = setup.kind(setup)
        if setup.kind is process.Peers:  # transformers compiles for a CPU only if it is told to
            config = self.contender._static["compile_config"] = transformers.CompileConfig(backend="eager", mode=None)
            config._compile_all_devices = True

    def do(self, job):
        return Outcome(value=getattr(self.contender, job[0])(*job[1:]))

    def close(self):
        pass


@pytest.fixture
def measured(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "Worker", WorkerHere)
    monkeypatch.setattr(run, "_warm_up", lambda processes: [each.warm_up() for each in processes])
    monkeypatch.setattr(inductor, "limit_compilers", lambda count: None)
    monkeypatch.setattr(process, "_compiled_kernels", lambda: 0)
    sizes = {"LONG_PROMPT_TOKENS": 0, "LONG_PROMPT_MS": 0, "NEW_LENGTHS": (2,), "PEERS_TOKENS": 5}
    for name, value in sizes.items():
        monkeypatch.setattr(process, name, value)

    def measured(case):
        row = Row(case.name)
        run.measure([case], [row], Namespace(tiny=True, timeout=1, profile=False), progress=lambda text: None)
        return row.measurement

    yield measured
    torch.compiler.reset()


def test_a_case_gives_its_figures_and_the_peer_compiles_only_as_it_warms_up(measured):
    found = measured(replace(CASE, prompt=9, new_tokens=6))
    assert list(found.peers) == ["eager", "compiled"]
    assert found.ours == pytest.approx((found.figures["prompt, ms"] + 5 * found.figures["step, ms"]) / 6)
    assert {"first call, s", "compiled's first call, s", "compiles at new lengths"} <= found.figures.keys()


@pytest.mark.parametrize(("batch", "prompt", "counted"), [(1, 200, 30), (32, 4000, 3000)])
def test_a_cold_start_is_not_taken_for_a_long_prompt(batch, prompt, counted):
    calls = iter([(3000, 500), (30, 500)])
    assert process._better_of_two(replace(CASE, batch=batch, prompt=prompt), lambda: next(calls)) == (counted, 500)


def test_wrong_tokens_are_noticed(measured, monkeypatch):
    def forward(self, model, original=DecodeStep._forward):
        original(self, model)
        self.best = self.logits.argmin(-1)

    monkeypatch.setattr(DecodeStep, "_forward", forward)
    with pytest.raises(Exception, match="deviations below the best"):
        measured(CASE.against(()))


def test_weights_overlap_until_they_are_separated():
    weights = OverlappingWeights(CASE.model, DEVICE, tiny=True)
    matrices = [x for x in weights.model.parameters() if x.ndim > 1]
    values = [x.clone() for x in matrices]
    weights.separate()
    weights._pool.zero_()
    assert all(torch.equal(x, value) and 0.01 < x.std() < 0.03 for x, value in zip(matrices, values, strict=True))
    layer, head, cache = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 64 + 2 * 32, 64 * 32 + 32, 2 * 16 * 5.5
    assert CASE.bytes_of_a_step(weights.model) == 2 * (layer + head + cache)
