"""What only a real capture shows."""

import copy
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_tiles as tt
from tests.integrations.generation.helpers import assert_generate_alike, assert_same_output, generate, outcome, prompts
from tests.nn.families import twins
from tests.support import recording
from triton_tiles.integrations.generation.capture import captured

pytestmark = pytest.mark.gpu


def test_a_failed_capture_leaves_the_stream_the_generator_and_the_allocator_usable():
    x, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    torch.manual_seed(0)
    expected = torch.rand(3, device="cuda")
    torch.manual_seed(0)
    with pytest.raises(RuntimeError):
        captured(lambda: (x * 2).sum().item(), x.device)
    assert torch.cuda.current_stream() == stream
    assert torch.equal(torch.rand(3, device="cuda"), expected)
    torch.cuda.empty_cache()
    assert_generate_alike(*twins())


def test_a_graph_keeps_its_cublas_workspace_when_torch_lets_go_of_it():
    a, b = torch.ones(8, 1 << 18, device="cuda"), torch.ones(1 << 18, 8, device="cuda")  # cuBLAS splits this K
    result = torch.empty(8, 8, device="cuda")
    replay = captured(lambda: torch.mm(a, b, out=result), a.device)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.zeros(8 << 20, device="cuda") for _ in range(4)]
    result.zero_()
    replay()
    assert (result == 1 << 18).all()
    assert not any(x.any() for x in others)


def test_the_host_waits_for_the_stream_no_more_often_in_a_longer_call():
    ours, _ = twins()
    generate(ours)
    counts = []
    for length in (3, 20):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                generate(ours, max_new_tokens=length, min_new_tokens=length, eos_token_id=2, do_sample=True)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(each.message) for each in caught))
    assert outcome(ours) == "replayed"
    assert 0 < counts[1] <= counts[0]


@pytest.mark.hopper
def test_weights_that_are_loaded_early_are_those_of_the_latest_update():
    widths = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 64}
    ours, _ = twins(dtype=torch.bfloat16, **widths)
    with recording(rehearsals=True) as plans:
        generate(ours)
    assert sum("early" in x.name for plan in plans for x in plan.launches) >= 4
    for _ in range(3):
        for weight in ours.parameters():
            weight.data.normal_(mean=weight.ndim == 1, std=0.04)
        output = generate(ours, **prompts(padded=False))
        with torch.no_grad():
            expected = tt.nn.revert(copy.deepcopy(ours)).float()(output.sequences[:, :-1]).logits[:, -3:]
        assert (torch.stack(output.logits, 1) - expected).norm() <= 0.03 * expected.norm()
    assert (outcome(ours), len(ours._generation.idle)) == ("replayed", 1)


def test_threads_on_their_own_streams():
    ours, theirs = twins()
    inputs = [prompts(length=length) for length in (5, 5, 3, 3)]
    expected = [generate(theirs, max_new_tokens=20, **each) for each in inputs]
    generate(ours)
    torch.cuda.synchronize()

    def on_a_stream(each):
        options = {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            output = ours.generate(max_new_tokens=20, **each, **options)
        stream.synchronize()
        return output

    with ThreadPoolExecutor(2) as pool:
        for found, wanted in zip(pool.map(on_a_stream, inputs), expected, strict=True):
            assert_same_output(found, wanted)
    assert all(not isinstance(known.step, str) for known in ours._generation.idle)


def test_a_call_leaves_no_cache_behind_and_the_graphs_go_with_the_model(captures):
    def allocated():
        captures.clear()
        gc.collect()
        return torch.cuda.memory_allocated()

    generate(twins()[0])  # cuBLAS keeps a workspace for each stream
    before = allocated()
    ours, _ = twins()
    generate(ours)
    after_a_short_call = allocated()
    generate(ours, max_new_tokens=200)
    assert allocated() == after_a_short_call
    del ours, _
    assert allocated() == before
