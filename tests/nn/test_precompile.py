"""A model's first call is rehearsed, to compile its kernels together, and the rehearsal leaves no trace."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import triton_tiles as tt
from tests.support import DEVICE, planning_for, randn, recording
from triton_tiles.nn import precompile
from triton_tiles.runtime import precompile as compiler
from triton_tiles.runtime.compiler import Variant


def network():
    layers = (nn.Linear(24, 40), nn.BatchNorm1d(40), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(40, 8))
    return tt.nn.convert(nn.Sequential(*layers).to(DEVICE))


def variants(plans):
    return {Variant.of(launch) for plan in plans for launch in plan.launches}


def test_a_rehearsal_leaves_no_trace():
    model, x, seen = network(), randn(6, 24, grad=True), []
    model[0].register_forward_hook(lambda *_: seen.append("forward"))
    model[0].register_full_backward_hook(lambda *_: seen.append("backward"))
    model[0].weight.register_hook(seen.append)
    x.register_hook(seen.append)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_device_module(DEVICE) if x.is_cuda else torch
    random_state = generator.get_rng_state()
    with recording(rehearsals=True) as plans, compiler.compiling_together():
        precompile.rehearse(model, (x * 1,), {})
    assert len(plans) >= 6
    assert not seen
    assert all(leaf.grad is None for leaf in (x, *model.parameters()))
    assert torch.equal(generator.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_rehearsal_finds_the_kernels_of_a_language_models_step_and_spares_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=64, **sizes)
    model = tt.nn.convert(transformers.LlamaForCausalLM(config).bfloat16())
    tokens, cache = torch.randint(64, (2, 8)), transformers.DynamicCache()
    arguments = {"input_ids": tokens, "labels": tokens, "past_key_values": cache}
    assert precompile.can_rehearse(model)
    with planning_for("sm_90") as rehearsed:
        precompile.rehearse(model, (), arguments)
    assert cache.get_seq_length() == 0
    with planning_for("sm_90") as real:
        model(**arguments).loss.backward()
    assert variants(rehearsed) == variants(real) != set()


def test_explain_leaves_out_the_rehearsal():
    model, x = network().eval(), randn(6, 24)

    def first_call():
        with compiler.compiling_together():
            precompile.rehearse(model, (x,), {})
        return model(x)

    assert len(tt.explain(first_call).launches) == len(tt.explain(model, x).launches) > 0


def test_a_users_own_code_is_never_rehearsed():
    class Own(nn.ReLU):
        def forward(self, x):
            return x

    model = network()
    assert precompile.can_rehearse(model)
    assert not precompile.can_rehearse(nn.Sequential(model, Own()))
    with torch.autograd.graph.save_on_cpu():
        assert not precompile.can_rehearse(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not precompile.can_rehearse(model)
    model[3].forward = torch.relu
    assert not precompile.can_rehearse(model)


def test_a_call_that_was_postponed_runs_the_next_time():
    x = randn(7, 13)
    with compiler.compiling_together():
        assert not torch.equal(tt.copy(x.t()), x.t())
    assert torch.equal(tt.copy(x.t()), x.t())


def test_the_hook_runs_once_in_a_model_and_in_its_copy():
    model, x = network().eval(), randn(6, 24)
    with mock.patch.object(torch.cuda, "device_count", return_value=1):
        precompile.compile_at_first_call(model)
        precompile.compile_at_first_call(model)
    assert len(model._forward_pre_hooks) == 1
    for each in (copy.deepcopy(model), model):
        with mock.patch.object(precompile, "rehearse", wraps=precompile.rehearse) as rehearse:
            assert torch.equal(each(x), each(x))
        assert rehearse.call_count == x.is_cuda
        assert not each._forward_pre_hooks


@pytest.mark.triton_version
def test_other_processes_fill_the_cache_and_only_once(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler.os, "sched_getaffinity", lambda pid: {0, 1})
    with planning_for("sm_80") as plans:
        tt.copy(torch.ones(64))
        tt.copy(torch.ones(64), out_dtype=torch.float16)
    wanted = list(variants(plans))
    compiler.compile_in_processes(wanted, "sm_80")
    assert len(list(tmp_path.rglob("*.cubin"))) == 2
    monkeypatch.setattr(compiler, "ProcessPoolExecutor", None)
    compiler.compile_in_processes(wanted, "sm_80")
