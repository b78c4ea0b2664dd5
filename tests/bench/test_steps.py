"""The suites of whole models, at their tiny sizes. Their processes' work is done in this one, to spare the imports."""

from functools import partial
from statistics import mean, median

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._functorch import config as autograd_config

import triton_tiles as tt
from bench import cli, inductor
from bench.results import Entry, Result
from bench.steps import batches, check, contenders, networks, other_models, process, profiles, run
from bench.steps.run import _side_by_side
from bench.suite import find_suites
from bench.suites.steps import PROMPTS, SENTENCES
from bench.workers import Outcome
from tests.support import DEVICE
from triton_tiles.runtime import precompile

for library in ("transformers", "peft", "timm"):
    pytest.importorskip(library)

SUITES = find_suites("bench.suites")


class WorkerHere:
    def __init__(self, setup, timeout, serve, imports):
        self.runner = process.Runner(setup)

    def do(self, request):
        return process.answer(self.runner, *request)

    def close(self):
        pass


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs a suite, and returns the exit code and the result."""
    monkeypatch.setattr(run, "Worker", WorkerHere)
    # torch's compiler does not survive being used from threads that come and go.
    monkeypatch.setattr(run, "_side_by_side", lambda work, items, most=None: list(map(work, items)))
    monkeypatch.setattr(process, "STAGGER_SECONDS", 0)
    monkeypatch.setattr(cli, "find_spec", lambda name: None)  # Liger's patches would outlast the test
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(inductor, "take_turns", lambda locks: None)
    monkeypatch.setattr(inductor, "limit_compilers", lambda count: None)
    monkeypatch.setattr(precompile, "MOST_PROCESSES", precompile.MOST_PROCESSES)

    def bench(suite, *argv):
        code = cli.main([suite, "--tiny", "--no-plots", "--rounds=1", "--job-steps=2", f"--output={tmp_path}", *argv])
        return code, Result.load(tmp_path / f"{suite}.partial.json")

    with torch._dynamo.config.patch(recompile_limit=8), autograd_config.patch(force_non_lazy_backward_lowering=False):
        yield bench
    torch.compiler.reset()
    torch.backends.cuda.enable_cudnn_sdp(True)  # a peer's job turns it off in its process, which is this one


def test_a_fine_tuning_job_gives_every_figure(bench, tmp_path):
    code, result = bench("fine-tuning", "--only=Qwen", "--profile", "--at-once=2")
    (row,) = result.rows
    assert (code, list(row.measurement.peers)) == (0, ["eager", "compiled"])
    for entry in row.entries.values():
        assert entry.job > entry.first_step > 0
        assert min(entry.busy_ms, entry.launches, entry.repeated_ms) > 0
        assert entry.mean_loss == pytest.approx(row.entries["eager"].mean_loss, rel=0.01)
        assert entry.at_once == 2
    assert result.departures == ["without liger", "tiny models", "jobs of 2 steps"]
    profile = (tmp_path / "profiles.txt").read_text()
    assert "launches a step" in profile
    assert "(backward)" in profile
    assert "function.py" in profile


@pytest.mark.parametrize("case", SUITES["fine-tuning"].cases, ids=lambda case: case.name)
@pytest.mark.usefixtures("bench")
def test_the_compiled_peer_is_right_and_a_new_length_does_not_compile_it_again(case):
    workload = contenders.build(case.network, DEVICE, tiny=True)
    made = [batches.batch_of([n, 4], 50, case.padding.masked, DEVICE, torch.Generator()) for n in (11, 13)]
    workload = workload._replace(batch=made[0])
    eager, compiled = (
        contenders.step_of(name, case, workload, check.without_dropout(workload.model))
        for name in ("eager", "compiled")
    )
    graphs = [counters["stats"]["unique_graphs"]]
    for batch in made:
        torch.testing.assert_close(check.results(compiled, batch), check.results(eager, batch), atol=0.01, rtol=0.05)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] < graphs[1] == graphs[2]


@pytest.mark.parametrize("network", [other_models.QWEN3_VL, other_models.WHISPER], ids=lambda x: x.name)
@pytest.mark.usefixtures("bench")
def test_the_compiled_peer_of_a_model_with_two_stacks_is_right(network, monkeypatch):
    compiled_functions = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled_functions.append(function) or function)
    case = next(x for x in SUITES["other-models"].cases if x.network is network)
    workload = contenders.build(network, DEVICE, tiny=True)
    steps = (contenders.step_of(x, case, workload, contenders.twin(workload.model)) for x in ("compiled", "eager"))
    torch.testing.assert_close(*(check.results(step, workload.batch) for step in steps))
    kinds = [type(getattr(x, "__self__", None)).__name__ for x in compiled_functions]
    assert sum(kind.endswith(("Layer", "Block")) for kind in kinds) == 2


@pytest.mark.parametrize(
    ("suite", "only", "peers"),
    [
        ("steps", "BERT", ["eager"]),
        ("steps-int4", "int4", []),
        ("steps-short", "32 experts", []),
        ("other-models", "plain torch", []),
        ("steps-compiled", "ViT", ["compiled"]),
    ],
)
def test_a_model_on_one_batch_is_checked_in_fp32_and_timed(bench, suite, only, peers):
    code, result = bench(suite, "--only", only, "--contenders", *peers or ["ours"])
    assert code == 0
    for row in result.rows:
        assert list(row.measurement.peers) == peers
        assert 0 < max(errors["ours"] for errors in row.measurement.errors) < 0.05


def test_a_decoders_cases_share_a_process_and_only_the_first_finds_its_caches_empty(bench, monkeypatch):
    monkeypatch.setattr(tt.nn, "convert", lambda model, **options: model)
    code, result = bench("steps", "--only=Qwen2.5", "--contenders", "eager", "ours-logits", "--profile")
    assert (code, [row.group for row in result.rows]) == (0, ["decoders", "prefill", "decoding"])
    assert [bool(row.entries["ours"].first_step) for row in result.rows] == [True, False, False]
    assert all(row.ratio and row.entries["ours"].kernels for row in result.rows)


def test_a_wrong_model_gets_no_ratio(bench, monkeypatch):
    def spoil(model, **options):
        model.model.norm.register_forward_hook(lambda module, args, y: 1.5 * y)

    monkeypatch.setattr(tt.nn, "convert", spoil)
    for suite, contender, message in (("fine-tuning", "eager", "for eager"), ("steps", "ours", "our results are off")):
        code, result = bench(suite, "--only=Qwen2.5", "--contenders", contender)
        assert (code, result.rows[0].measurement) == (1, None)
        assert message in result.rows[0].failure


def test_a_job_that_learns_otherwise_than_eagers_is_wrong():
    case, eager = SUITES["fine-tuning"].cases[0], Entry(sizes=[12.0, 3.0], mean_loss=8.0)
    assert check.disagreement(case, Entry(sizes=[12.01, 3.1], mean_loss=8.1), eager) is None
    for loss in (9.0, float("nan")):
        assert "mean loss" in check.disagreement(case, Entry(sizes=[12.0, 3.0], mean_loss=loss), eager)


@pytest.fixture
def scripted(bench, monkeypatch):
    """Workers that answer at once. The failures that they are given come once each."""
    requests, failures = [], {}

    class ScriptedWorker(WorkerHere):
        def __init__(self, setup, timeout, serve, imports):
            self.contender, self.imports = setup.contender, any(imports)

        def do(self, request):
            requests.append((self.contender, *request))
            if failure := failures.pop((self.contender, request[0]), None):
                if isinstance(failure, BaseException):
                    raise failure
                return Outcome(failure=failure)
            answers = {
                "warm_up": {"first_step": 1.0, "job": 9.0, "sizes": [1.0, 1.0]},
                "sample": 20.0 if self.imports else 10.0,
                "after_rounds": {"peak_gib": 4.0 if self.imports else 1.0},
            }
            return Outcome(value=answers.get(request[0], {}))

    monkeypatch.setattr(run, "Worker", ScriptedWorker)
    monkeypatch.setattr(run, "_side_by_side", _side_by_side)
    return requests, failures


def test_contenders_and_the_baseline_take_rounds_in_turn(bench, scripted):
    _, result = bench(
        "fine-tuning", "--only=BERT", "--rounds=2", "--contenders=eager", "--baseline", str(cli.RESULTS.parents[1])
    )
    assert [request[-1] for request in scripted[0] if request[1] == "sample"] == [0, 0, 0, 1, 1, 1]
    assert result.rows[0].measurement.beside == {"baseline": 20.0}
    assert result.rows[0].measurement.figures == {"memory / eager": 1.0, "memory / baseline": 0.25}


def test_only_ours_imports_another_triton(bench, scripted, monkeypatch, tmp_path):
    (tmp_path / "triton-9.9.dist-info").mkdir()
    (tmp_path / "triton-9.9.dist-info" / "METADATA").write_text("Name: triton\nVersion: 9.9\n")
    folders, worker = {}, run.Worker

    def watched(setup, timeout, serve, imports):
        folders[setup.contender] = [folder for folder in imports if folder]
        return worker(setup, timeout, serve, imports)

    monkeypatch.setattr(run, "Worker", watched)
    _, result = bench("fine-tuning", "--only=BERT", "--contenders=compiled", f"--triton={tmp_path}")
    assert folders == {"ours": [tmp_path], "compiled": []}
    assert (result.environment["triton"], result.environment["triton of the peers"]) == ("9.9", triton.__version__)


def test_a_failed_peer_loses_nothing_else_and_one_out_of_memory_tries_again_alone(bench, scripted):
    scripted[1].update({("compiled", "sample"): "broken", ("eager", "warm_up"): "CUDA out of memory"})
    code, result = bench("fine-tuning", "--only=BERT", "--at-once=3", "--jobs=3")
    (row,) = result.rows
    assert (code, row.failure, row.measurement.peers) == (1, "compiled: broken", {"eager": 10.0})
    assert [(entry.job, entry.at_once) for entry in row.entries.values()] == [(9.0, 3), (None, 1), (9.0, 3)]


def test_a_run_that_is_cut_off_keeps_its_jobs(bench, scripted, tmp_path):
    scripted[1]["ours", "sample"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        bench("fine-tuning", "--only=BERT")
    (row,) = Result.load(tmp_path / "fine-tuning.partial.json").rows
    assert [entry.job for entry in row.entries.values()] == [9.0] * 3


def test_slow_steps_after_the_first_are_stalls(bench, monkeypatch):
    monkeypatch.setattr(tt.nn, "convert", lambda model, **options: model)
    monkeypatch.setattr(process, "STALL_SECONDS", 0)
    _, result = bench("fine-tuning", "--only=Qwen", "--contenders=ours")
    assert [number for number, _ in result.rows[0].entries["ours"].stalls][:3] == [2, 3, 4]


@pytest.mark.parametrize("padding", [PROMPTS, SENTENCES])
@pytest.mark.parametrize("rounds", [run.ROUNDS, batches.MOST_ROUNDS + 1])
def test_timed_batches_have_lengths_of_their_own_and_rounds_are_alike(padding, rounds):
    schedule = batches.schedule(padding, run.JOB_STEPS, rounds, process.ROUND_STEPS)
    assert schedule.rounds == batches.schedule(padding, 1, rounds, process.ROUND_STEPS).rounds
    timed = [[max(lengths) for lengths in each] for each in schedule.rounds]
    distinct = {length for each in timed for length in each}
    assert len(distinct) == rounds * process.ROUND_STEPS
    assert not distinct & {max(lengths) for lengths in schedule.job}
    assert max(map(mean, timed)) < 1.15 * min(map(mean, timed))
    assert median(n for lengths in schedule.job for n in lengths) == pytest.approx(padding.median, rel=0.1)


def test_padding_is_masked_and_has_no_labels():
    tokens, labels, mask, _ = batches.batch_of([3, 5], 50, False, "cpu", torch.Generator())
    assert mask.tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert torch.equal(labels, tokens.masked_fill(mask == 0, networks.IGNORED))


def test_busy_time_counts_overlapping_kernels_once():
    launches = [profiles.Launch("", *times) for times in [(7, 8), (0, 3), (1, 2), (2, 5)]]
    assert profiles.busy_ms(launches) == 6


def test_a_kernels_time_leaves_out_its_wait_for_the_one_before():
    launches = [profiles.Launch("early", 1, 5), profiles.Launch("first", 0, 3)]
    assert [(x["name"], x["ms"]) for x in profiles.kernels_of(launches, 1)] == [("first", 3), ("early", 2)]


@pytest.mark.parametrize(
    ("network", "millions"), [(networks.WHOLE_QWEN, 494), (networks.WHOLE_LLAMA, 1236), (networks.WHOLE_BERT, 110)]
)
def test_whole_models_have_their_published_sizes(network, millions):
    with torch.device("meta"):
        model = network.build(False).model
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions


def test_the_step_holds_its_frozen_weights_once_and_only_in_int4():
    workload = contenders.build(networks.LORA_ON_INT4, DEVICE, tiny=True)
    step = contenders.step_of("ours", SUITES["steps-int4"].cases[1], workload, contenders.twin(workload.model))
    models = workload.model, step.model
    packed = [{x.data_ptr() for name, x in model.named_parameters() if name.endswith("_packed")} for model in models]
    assert len(packed[0] | packed[1]) == len(packed[1]) == 7
    assert not any(name.endswith("base_layer.weight") for model in models for name, _ in model.named_parameters())
