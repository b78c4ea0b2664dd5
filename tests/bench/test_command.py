from contextlib import closing
from pathlib import Path

import pytest
import torch

from bench import cli
from bench.results import Result, current_commit
from bench.workers import Job, Worker

ROOT = Path(__file__).parents[2]
STAND_INS = "tests.bench.stand_ins"


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    return lambda *argv: cli.main(["--output", str(tmp_path), "--jobs", "0", *argv], STAND_INS)


def test_a_complete_run_warms_measures_and_reports(bench, tmp_path, capsys):
    assert bench("steady", "--jobs", "2", "--commit", "abc123") == 0

    result = Result.load(tmp_path / "steady.json")
    assert [row.ratio for row in result.rows] == [8.0, 0.5]
    assert result.environment.items() >= {"commit": "abc123", "card": "Stand-in", "torch": torch.__version__}.items()
    assert (tmp_path / "steady.png").read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.glob("*.partial.*"))
    warmers = {int((tmp_path / f"{name}.warm").read_text()) for name in ("ahead", "behind")}
    assert result.rows[0].measurement.figures["pid"] not in warmers
    printed = capsys.readouterr().out
    assert "Geometric mean 2.000; worst 0.500 (behind)." in printed
    assert "[steady 1/2" in printed


def test_a_resident_case_is_measured_where_it_was_warmed_up(bench, tmp_path):
    assert bench("resident", "--jobs", "2", "--no-plots") == 0
    pids = {row.name: row.measurement.figures["pid"] for row in Result.load(tmp_path / "resident.json").rows}
    assert pids == {name: int((tmp_path / f"{name}.warm").read_text()) for name in ("one", "two", "three")}
    assert len(set(pids.values())) == 2


def test_failures_lose_neither_other_cases_nor_the_last_complete_result(bench, tmp_path, capsys):
    (tmp_path / "shaky.json").write_text("kept")
    assert bench("shaky") == 1

    raises, dies, last = Result.load(tmp_path / "shaky.partial.json").rows
    assert raises.failure == "ValueError: no [such] tile"
    assert "exit code 7" in dies.failure
    assert last.measurement.figures == {"rows saved before": 2}
    assert (tmp_path / "shaky.json").read_text() == "kept"
    assert "FAILED: ValueError: no [such] tile" in capsys.readouterr().out


def test_a_filtered_run_is_kept_apart(bench, tmp_path):
    assert bench("--only", "behind", "--no-plots") == 0
    assert [path.name for path in tmp_path.iterdir()] == ["steady.partial.json"]
    assert [row.name for row in Result.load(tmp_path / "steady.partial.json").rows] == ["behind"]


def test_a_baseline_is_another_checkouts_package_under_these_benchmarks(bench, tmp_path):
    for package, source in (("triton_tiles", "COST = 20.0"), ("bench", "raise ImportError")):
        (tmp_path / "old" / package).mkdir(parents=True)
        (tmp_path / "old" / package / "__init__.py").write_text(source)
    assert bench("raced", "--baseline", str(tmp_path / "old"), "--contenders", "b", "--jobs", "4", "--no-plots") == 0

    result = Result.load(tmp_path / "raced.partial.json")
    measured = result.rows[0].measurement
    assert (measured.ours, measured.peers, measured.beside) == (10.0, {"b": 30.0}, {"baseline": 20.0})
    assert measured.figures == {"memory / baseline": 0.5}
    assert result.departures == ["without a", "with a baseline"]
    assert len(list(tmp_path.glob("*.warm"))) == 2


def test_a_case_that_hangs_is_given_up():
    with closing(Worker(STAND_INS, timeout=0.2)) as worker:
        outcome = worker.do(Job("stuck", "hangs"))
    assert "no result after 0.2 s" in outcome.failure


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["stedy"], "unknown suite 'stedy'; the suites are steady, shaky, stuck"),
        (["--only", "nothing"], "no case has 'nothing'"),
        (["--contenders", "nobody"], "no case has the contender 'nobody'"),
        (["--baseline", "docs"], "--baseline must be a folder that holds the package"),
        (["steady", "--baseline", str(ROOT)], "'steady' cannot take a --baseline"),
        (["steady", "--tiny"], "--tiny is for suites of whole models"),
        (["--triton", "docs"], "--triton must be a folder in which Triton is installed"),
        (["--rounds", "0"], "--rounds must be from 1 to"),
        (["--at-once", "0"], "--at-once must be 1 or more"),
        (["--jobs", "-1"], "--jobs must be 0 or more"),
        (["--timeout", "nan"], "--timeout must be above 0"),
        (["--output", __file__], "for --output"),
    ],
)
def test_bad_arguments_are_named(bench, capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        bench(*argv)
    assert message in capsys.readouterr().err


def test_without_a_gpu_cases_can_be_listed_but_not_run(bench, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert bench("steady", "--list") == 0
    assert capsys.readouterr().out == "steady: ahead (ours)\nsteady: behind (ours)\n"
    with pytest.raises(SystemExit, match="2"):
        bench("steady")
    assert "need a CUDA GPU" in capsys.readouterr().err


def test_the_commit_is_unknown_outside_a_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "none"))
    assert current_commit(tmp_path) == "unknown"
