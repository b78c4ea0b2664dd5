"""The tuner and its cache. Without a GPU, a stand-in for the clock decides which candidate wins."""

import json
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch

import triton_tiles as tt
from tests.support import kernels_of, quarters, recording
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.ops.common.pointwise import pointwise
from triton_tiles.ops.product.op import gemm
from triton_tiles.plans.job import Job
from triton_tiles.plans.strided import Strided
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import TARGETS
from triton_tiles.tuning import cache, keys, trial, tuner
from triton_tiles.tuning.keys import bucket

KEY = {"card": "a card", "sizes": "1x2x3"}
WINNER = "128x256"
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_TILES_CACHE", str(tmp_path / "cache"))
    tuner.forget_plans()
    yield cache.folder()
    tuner.forget_plans()


def job(m, n=4096, k=4096):
    operands = Strided(0, torch.bfloat16, (m, k), (k, 1)), Strided(1, torch.bfloat16, (k, n), (1, k))
    return Job(TARGETS["sm_90"], operands, (), identity(torch.float32, torch.bfloat16))


@pytest.fixture
def clock():
    """Stands in for the trial on a GPU. Its `winner` takes `time` and every other plan takes 1."""

    def times(plans, *rest):
        return {name: stand_in.time if name == stand_in.winner else 1.0 for name in plans}

    with (
        mock.patch.object(tuner, "time_plans", side_effect=times) as stand_in,
        mock.patch.object(torch.cuda, "get_device_name", return_value="a card"),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False),
    ):
        stand_in.winner, stand_in.time = WINNER, 0.5
        yield stand_in


def tune(m):
    tuner.tune(gemm, job(m), [mock.Mock(device=GPU)], None)


def test_a_winner_serves_its_whole_bucket_and_nothing_else(clock):
    for m in (4000, 4096, 3100):
        tune(m)
    assert clock.call_count == 1
    assert tuner.tuned_config(gemm, job(3500), GPU).name == WINNER
    assert tuner.tuned_config(gemm, job(5000), GPU) is None
    assert tuner.tuned_config(gemm, job(4000, n=4000), GPU) is None
    with mock.patch.object(torch.cuda, "get_device_name", return_value="another card"):
        assert tuner.tuned_config(gemm, job(4000), GPU) is None
    with mock.patch("triton.__version__", "0.1"):
        assert tuner.tuned_config(gemm, job(4000), GPU) is None


def test_an_entry_from_another_process_replaces_plans_already_made(clock):
    cache.write(tuner._key(gemm, job(1234), GPU), "128x192", {})
    with mock.patch.object(tuner, "forget_plans") as forget:
        tune(1234)
        tune(1234)
    assert (clock.call_count, forget.call_count) == (0, 1)


def test_other_kernel_source_does_not_use_the_entry(clock):
    tune(4096)
    with mock.patch.object(keys, "_kernel_source", return_value="changed"):
        assert tuner.tuned_config(gemm, job(4096), GPU) is None


def test_a_lack_of_memory_is_only_a_warning(clock, folder):
    clock.side_effect = torch.OutOfMemoryError
    with pytest.warns(UserWarning, match="not enough free memory"):
        tune(4096)
    assert not folder.exists()


def test_nothing_is_timed_during_a_capture(clock):
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        tune(4096)
    assert not clock.called


def test_a_home_that_does_not_exist_is_an_empty_cache(monkeypatch):
    monkeypatch.setenv("TRITON_TILES_CACHE", "~no_such_user/cache")
    assert cache.read(KEY) is None


def test_sequences_of_similar_lengths_share_a_pointwise_entry():
    jobs = [job(1)._replace(operands=(Strided(0, torch.bfloat16, (2, n, 8), (8 * n, 8, 1)),)) for n in (100, 120, 130)]
    assert [pointwise.tuning_sizes(each) for each in jobs] == [(256, 8), (256, 8), (384, 8)]


def test_the_default_stays_unless_it_clearly_loses(clock):
    clock.time = 0.99
    tune(4096)
    assert tuner.tuned_config(gemm, job(4096), GPU) is None


def test_an_entry_can_only_name_a_candidate(clock, folder):
    tune(4096)
    (path,) = folder.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"choice": "1x1"}))
    assert tuner.tuned_config(gemm, job(4096), GPU) is None


def test_a_candidate_that_does_not_compile_is_skipped():
    plans = {name: gemm.plan(job(4096), gemm.candidates(job(4096))[name]) for name in ("128x256", "64x128", "64x64")}

    def compiled(variant, arch):
        if variant == Variant.of(plans["64x128"].launches[0]):
            raise RuntimeError("out of registers")
        return mock.Mock(metadata=mock.Mock(shared=0))

    with mock.patch.object(Variant, "compile", compiled), pytest.warns(UserWarning, match="64x128.*registers"):
        assert [trial._is_usable(*named, TARGETS["sm_90"]) for named in plans.items()] == [True, False, True]


def test_nothing_is_remembered_if_the_default_cannot_run(clock, folder):
    clock.side_effect = lambda *arguments: {}
    tune(4096)
    assert not folder.exists()


def test_buckets():
    assert [bucket(size) for size in (0, 1, 16, 17, 25, 33, 3072, 3073)] == [16, 16, 16, 24, 32, 48, 3072, 4096]


def test_format_version_1_opens(monkeypatch):
    monkeypatch.setenv("TRITON_TILES_CACHE", str(Path(__file__).parents[1] / "data" / "tuning"))
    assert cache.read(KEY) == "128x192"


def test_an_entry_of_release_9cffb4d_opens_and_outlasts_tuning(folder, clock):
    (stored,) = (Path(__file__).parents[1] / "data" / "9cffb4d" / "tuning" / "v1").iterdir()
    folder.mkdir(parents=True)
    (folder / stored.name).write_bytes(stored.read_bytes())
    assert cache.read(json.loads(stored.read_text())["key"]) == "default"
    torch.cuda.get_device_name.return_value = "NVIDIA H200"
    tuner.tune(gemm, job(1024, 1024, 1024), [mock.Mock(device=GPU)], None)
    assert clock.called  # the entry is for other kernel source
    assert (folder / stored.name).read_bytes() == stored.read_bytes()


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b'{"version": 1', b"[]", b"[" * 100_000, b'{"version": 2}'])
def test_a_damaged_file_costs_only_its_own_entry(folder, damage):
    cache.write(KEY, "first", {})
    (path,) = folder.iterdir()
    cache.write({"card": "other"}, "second", {})
    path.write_bytes(damage)
    assert (cache.read(KEY), cache.read({"card": "other"})) == (None, "second")
    cache.write(KEY, "again", {})
    assert cache.read(KEY) == "again"


def test_a_kill_in_mid_write_keeps_the_old_entry():
    def half(path, text, **options):
        path.write_bytes(text[: len(text) // 2].encode())
        raise KeyboardInterrupt

    cache.write(KEY, "old", {})
    with mock.patch.object(Path, "write_text", half), pytest.raises(KeyboardInterrupt):
        cache.write(KEY, "new", {})
    assert cache.read(KEY) == "old"


def test_a_folder_that_cannot_be_written_only_warns(clock, folder):
    folder.parent.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="only for this process"):
        tune(4096)
    assert tuner.tuned_config(gemm, job(4096), GPU).name == WINNER
    assert folder.parent.read_text() == "a file is in the way"


def test_a_failed_rename_leaves_no_file(folder):
    with mock.patch.object(Path, "replace", side_effect=PermissionError), pytest.warns(UserWarning, match="only for"):
        cache.write(KEY, "kept", {})
    assert not list(folder.iterdir())
    assert cache.read(KEY) == "kept"


def test_results_that_cannot_be_saved_are_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_UNSAVED", 2)
    monkeypatch.setattr(cache, "_unsaved", OrderedDict())
    folder.parent.write_text("a file is in the way")
    for name in "abc":
        with pytest.warns(UserWarning, match="only for this process"):
            cache.write({"card": name}, name, {})
    assert [cache.read({"card": name}) for name in "abc"] == [None, "b", "c"]


def test_a_winner_does_not_serve_another_carve_out(clock):
    tune(4096)
    fewer = job(4096)._replace(device=TARGETS["sm_90"]._replace(multiprocessors=100))
    assert tuner.tuned_config(gemm, job(4096), GPU).name == WINNER
    assert tuner.tuned_config(gemm, fewer, GPU) is None


def test_concurrent_processes_lose_nothing():
    script = """if True:
        import sys
        from triton_tiles.tuning import cache
        for index in range(300):
            cache.write({"own": f"{sys.argv[1]} {index}"}, sys.argv[1], {})
            cache.write({"shared": ""}, sys.argv[1], {})
            assert cache.read({"shared": ""}) in ("a", "b")
    """
    processes = [subprocess.Popen([sys.executable, "-c", script, name], cwd=Path(__file__).parents[2]) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert all(cache.read({"own": f"{name} {index}"}) == name for name in "ab" for index in range(300))


def test_nothing_is_timed_outside_the_block_or_on_a_cpu(folder):
    x = quarters(40, 64, dtype=torch.bfloat16)
    with mock.patch.object(tuner, "time_plans", side_effect=AssertionError):
        expected = tt.linear(x, x).cpu()
        with tt.autotune():
            assert torch.equal(tt.linear(x.cpu(), x.cpu()), expected)
    assert not folder.exists()


def entries(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]


@pytest.mark.gpu
def test_in_place_addmm_is_applied_once(folder):
    c, a, b = (quarters(*shape, dtype=torch.bfloat16) for shape in ((300, 264), (300, 136), (136, 264)))
    expected = (c.double() + a.double() @ b.double()).bfloat16()
    with tt.autotune():
        results = [tt.addmm(copy, a, b, out=copy) for copy in (c.clone(), c.clone())]
    assert all(torch.equal(result, expected) for result in results)
    (entry,) = entries(folder)
    assert len(entry["microseconds"]) > 2


@pytest.mark.gpu
def test_the_backward_pass_and_other_ops_are_tuned_too(folder):
    x, w = quarters(200, 136, dtype=torch.bfloat16), quarters(264, 136, dtype=torch.bfloat16, grad=True)
    seed, image, filters = quarters(200, 264, dtype=torch.bfloat16), quarters(2, 32, 16, 16), quarters(32, 1, 3, 3)
    with tt.autotune():
        tt.linear(x, w).backward(seed)
        assert torch.equal(tt.copy(seed.t()), seed.t())
        blurred = tt.depthwise_conv2d(image, filters)
    assert torch.equal(w.grad, (seed.double().t() @ x.double()).bfloat16())
    assert torch.equal(blurred, torch.nn.functional.conv2d(image.double(), filters.double(), groups=32).float())
    assert sorted(entry["key"]["op"] for entry in entries(folder)) == ["depthwise_forward", "gemm", "gemm", "pointwise"]


@pytest.mark.hopper
def test_later_calls_use_the_winner_and_a_wrong_candidate_cannot_win(folder):
    x = quarters(200, 128, dtype=torch.bfloat16)
    expected, real_plan, real_times = tt.linear(x, x), gemm.plan, tuner.time_plans

    def plan(job, config=None):  # one candidate leaves out most of K
        if config and config.name == "64x128":
            job = job._replace(operands=(job.operands[0].narrowed(1, 0, 16), job.operands[1].narrowed(0, 0, 16)))
        return real_plan(job, config)

    offered = []

    def rigged(plans, *rest):
        offered.extend(plans)
        return {name: {"64x128": 0.1, offered[-1]: 0.5}.get(name, 1) for name in real_times(plans, *rest)}

    with mock.patch.object(gemm, "plan", plan), mock.patch.object(tuner, "time_plans", rigged), tt.autotune():
        tt.linear(x, x)
    with recording() as plans:
        assert torch.equal(tt.linear(x, x), expected)
    assert kernels_of(plans) == ["hopper_gemm"]
    assert "64x128" in offered[:-1]
    assert offered[-1] in plans[0].launches[0].why
