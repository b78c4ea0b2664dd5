"""The launcher's use of Triton and of the CUDA runtime, with stand-ins for the driver."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaLauncher

from tests.support import run_script
from triton_tiles.runtime import launcher
from triton_tiles.runtime.plan import Int, Launch, Number, Pointer

GPU, STREAM, FUNCTION = torch.device("cuda", 0), 77, 1234


@pytest.fixture
def run(monkeypatch):
    """Triton's own wrapper, around a C function that only records its arguments."""
    wrapper = object.__new__(CudaLauncher)
    vars(wrapper).update(
        dict.fromkeys(["global_scratch_size", "profile_scratch_size", "gsan_enabled", "launch_cooperative_grid"], 0),
        **dict.fromkeys(["global_scratch_align", "profile_scratch_align", "num_ctas", "launch_pdl"], 1),
        launch=mock.Mock(),
        arg_annotations="annotations",
        kernel_signature="signature",
    )
    compiled = SimpleNamespace(run=wrapper, function=FUNCTION, packed_metadata=(4, 1, 512))
    monkeypatch.setattr(launcher, "_load", lambda variant, device: (compiled, []))
    monkeypatch.setattr(triton.runtime.driver, "_active", mock.Mock())
    return wrapper


@pytest.mark.triton_version
@pytest.mark.parametrize("cluster", [1, 2])
def test_the_c_function_gets_what_tritons_wrapper_would_give_it(run, cluster):
    x, arguments = (
        torch.zeros(8),
        (Pointer(0, torch.float32, 4, offset=4), "constant", (Int(5), Number(1, torch.int64))),
    )
    launch = launcher.GpuLaunch(Launch(None, 6, arguments, (), "", cluster=cluster), GPU)
    with mock.patch.object(CudaLauncher, "__call__", side_effect=AssertionError("the wrapper is slow")):
        launch([x, 3], STREAM)
    run(6 // cluster, 1, 1, STREAM, FUNCTION, (4, cluster, 512), None, None, None, x.data_ptr() + 4, 5, 3)
    ours, tritons = ([tuple(x) if type(x) is list else x for x in call.args] for call in run.launch.call_args_list)
    assert ours == tritons


@pytest.mark.triton_version
def test_a_kernel_that_needs_scratch_memory_goes_through_the_wrapper(run):
    run.profile_scratch_size = 64
    with mock.patch.object(CudaLauncher, "__call__") as wrapper:
        launcher.GpuLaunch(Launch(None, 6, (Int(5),), (), ""), GPU)([], STREAM)
    wrapper.assert_called_once_with(6, 1, 1, STREAM, FUNCTION, (4, 1, 512), None, None, None, 5)


def test_each_kernel_gets_its_own_launcher_whatever_other_threads_load(monkeypatch):
    """As in Triton 3.6, all launchers are loaded into one module, and then read from it."""
    module = SimpleNamespace()

    def load_launcher(name, metadata=None):
        module.launch = name
        time.sleep(0.005)
        return module.launch

    def flattened(name, arch):
        compiled = SimpleNamespace(src=name, metadata=None)
        compiled._init_handles = lambda: vars(compiled).update(run=load_launcher(name))
        return compiled, []

    monkeypatch.setattr(launcher, "_flattened", flattened)
    monkeypatch.setattr(launcher, "CudaLauncher", load_launcher)
    monkeypatch.setattr(triton.runtime.driver, "_active", object())
    monkeypatch.setattr(launcher, "describe_device", lambda device: SimpleNamespace(arch="sm_90"))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with ThreadPoolExecutor(4) as threads:
        built = threads.submit(launcher.build_launchers, range(100, 140), "sm_90", 4)
        loaded = threads.map(lambda name: launcher._load.__wrapped__(name, GPU)[0].run, range(8))
        assert list(loaded) == list(range(8))
        built.result()


def test_the_driver_starts_before_any_launcher_is_built(monkeypatch):
    """In Triton 3.6, a launcher that loads before the driver refuses every tensor map."""
    drivers = []
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    monkeypatch.setattr(triton.runtime.driver, "_default", "started")
    monkeypatch.setattr(launcher, "_flattened", lambda *_: (SimpleNamespace(src=None, metadata=None), []))
    monkeypatch.setattr(launcher, "CudaLauncher", lambda *_: drivers.append(triton.runtime.driver._active))
    launcher.build_launchers(range(2), "sm_90", 2)
    assert drivers == ["started"] * 2


def test_a_launch_on_another_card_opens_no_context_on_the_current_one(monkeypatch):
    cuda = SimpleNamespace(current=0, contexts=set(), launched_on=[])

    def set_device(index):
        cuda.current = index
        cuda.contexts.add(index)

    monkeypatch.setattr(launcher, "_thread", launcher._Thread())
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: setattr(cuda, "current", index))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: cuda.current, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    launches = [lambda buffers, stream: cuda.launched_on.append(cuda.current)]

    launcher.launch_all(launches, [], [], 1)
    assert (cuda.launched_on, cuda.current, cuda.contexts) == ([1], 0, {1})
    launcher.launch_all(launches, [], [], 0)
    assert (cuda.launched_on, cuda.current, cuda.contexts) == ([1, 0], 0, {0, 1})


@pytest.mark.triton_version
def test_a_process_that_compiled_the_hopper_kernel_exits_quietly(tmp_path):
    script = """
        import os, sys
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        import torch, triton_tiles as tt
        from tests.support import planning_for
        from triton_tiles.runtime.compiler import Variant

        with planning_for("sm_90") as plans:
            tt.linear(*torch.empty(2, 64, 64, dtype=torch.bfloat16))
        print(Variant.of(plans[0].launches[0]).compile("sm_90").name)
    """
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(tmp_path)):
        printed = run_script(script)
    assert printed.strip().splitlines()[-1].startswith("sm90_gemm"), printed
