"""Checks that run in each of two gloo processes, against plain torch on the whole tensors."""

import copy
import datetime
import functools
import json
import os
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import triton_tiles as tt
from tests.nn.families import tiny, tokens, with_lora
from tests.nn.twins import PlainMLP, swiglu
from tests.ops.grouped import reference as grouped

RANKS = 2
WHOLE = Replicate()
# The placements of x and of the weight, and the axis of a (2, 5, N) result that ends up sharded.
SPLITS = {
    "columns": (WHOLE, Shard(0), 2),
    "rows": (Shard(2), Shard(1), None),
    "tokens": (Shard(1), WHOLE, 1),
    "tokens into columns": (Shard(1), Shard(0), 2),
    "whole into rows": (WHOLE, Shard(1), None),
    "whole": (WHOLE, WHOLE, None),
}


@functools.cache
def mesh():
    return init_device_mesh("cpu", (RANKS,))


def spread(x, placement=WHOLE):
    return distribute_tensor(x.detach(), mesh(), [placement]).requires_grad_(x.requires_grad)


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_agree(ours, theirs, inputs, placements):
    """In results and gradients. Returns our results."""
    shards = [spread(x, placement) for x, placement in zip(inputs, placements, strict=True)]
    found, expected = ours(*shards), theirs(*inputs)
    whole = [gathered(y) for y in found]
    torch.testing.assert_close(whole, list(expected))
    seeds = [torch.randn_like(y) for y in expected]
    gradients = torch.autograd.grad(whole, shards, seeds)
    torch.testing.assert_close([gathered(x) for x in gradients], list(torch.autograd.grad(expected, inputs, seeds)))
    return found


@tt.epilogue
def block(acc, residual, scale):
    y = F.gelu(acc) * scale + residual
    return y, (y * y).sum(-1), y.mean(1, keepdim=True), y.sum()


@tt.epilogue
def largest(acc):
    return acc.amax(-1)


def fused_block(x, weight, bias, residual):
    return tt.linear(x, weight, bias, epilogue=block, args=(residual, 0.5))


def plain_block(x, weight, bias, residual):
    return block(F.linear(x, weight, bias), residual, 0.5)


def check_epilogues_on_uneven_shards():
    for of_x, of_weight, axis in SPLITS.values():
        inputs = leaves((2, 5, 7), (9, 7), (9,), (5, 9))
        y, *_ = assert_agree(fused_block, plain_block, inputs, [of_x, of_weight, WHOLE, Shard(0)])
        assert y.placements == (WHOLE if axis is None else Shard(axis),)


def check_gated_pairs():
    for of_x, of_weight, _ in (SPLITS["columns"], SPLITS["rows"]):
        assert_agree(
            lambda x, gate, up: [tt.linear(x, (gate, up), epilogue=tt.epilogues.swiglu)],
            lambda x, gate, up: [swiglu(F.linear(x, gate), F.linear(x, up))],
            leaves((2, 5, 7), (9, 7), (9, 7)),
            [of_x, of_weight, of_weight],
        )


def check_a_bare_row_parallel_product_stays_partial():
    inputs = leaves((5, 8), (6, 8))
    (y,) = assert_agree(lambda x, w: [tt.linear(x, w)], lambda x, w: [F.linear(x, w)], inputs, [Shard(1)] * 2)
    assert y.placements == (Partial(),)


def check_sums_are_completed_before_rounding():
    x, weight = torch.tensor([[256.0, 1, -256, 0]]).bfloat16(), torch.ones(1, 4).bfloat16()
    y = tt.linear(spread(x, Shard(1)), spread(weight, Shard(1)), epilogue=tt.epilogues.relu)
    assert y.full_tensor().item() == 1


def check_epilogues_never_share_a_rule():
    x, weight = leaves((4, 8), (6, 8))
    shards = spread(x), spread(weight, Shard(0))
    for function in (lambda acc: acc.sum(0), lambda acc: acc.sum(1), lambda acc: acc.amax(0), torch.tanh):
        found = tt.linear(*shards, epilogue=tt.epilogue(function))
        torch.testing.assert_close(found.full_tensor(), function(F.linear(x, weight)))


def check_refusals():
    x, weight = leaves((4, 8), (6, 8))
    with pytest.raises(tt.EpilogueError, match="`amax` cannot run over a sharded axis"):
        tt.linear(spread(x), spread(weight, Shard(0)), epilogue=largest)
    with pytest.raises(TypeError, match=r"a plain tensor of shape \(4, 8\) is mixed with DTensors"):
        tt.linear(x, spread(weight, Shard(0)))


def check_compiled():
    compiled = torch.compile(fused_block, fullgraph=True, dynamic=False, backend="aot_eager")
    for of_x, of_weight, _ in (SPLITS["columns"], SPLITS["rows"]):
        assert_agree(compiled, plain_block, leaves((2, 4, 8), (6, 8), (6,), (4, 6)), [of_x, of_weight, WHOLE, WHOLE])


def stacks():
    ours = nn.Sequential(tt.nn.MLP(8, 12), tt.nn.GatedMLP(8, 12)).double()
    return ours, nn.Sequential(PlainMLP(ours[0], F.gelu), PlainMLP(ours[1], swiglu))


def assert_trains_alike(ours, theirs, batch_is_split):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (ours, theirs)]
    for x in torch.randn(2, RANKS, 3, 8, dtype=torch.float64):
        ours(x[dist.get_rank()] if batch_is_split else x).square().mean().backward()
        theirs(x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close([gathered(x) for x in ours.parameters()], list(theirs.parameters()))


def check_ddp():
    ours, theirs = stacks()
    assert_trains_alike(nn.parallel.DistributedDataParallel(ours), theirs, batch_is_split=True)


def check_fsdp2():
    ours, theirs = stacks()
    for module in (ours[0], ours[1].up_proj, ours):  # a whole block stays fused; one with a sharded child does not
        fully_shard(module, mesh=mesh())
    assert_trains_alike(ours, theirs, batch_is_split=True)


def check_fp8_under_ddp_and_fsdp2():
    """A sharded layer casts its weight again in the backward pass, where any other keeps the cast."""
    with mock.patch("triton_tiles.nn.precision.LEAST_WIDTH", 128):
        alone = tt.nn.convert(tt.nn.GatedMLP(128, 128), precision="fp8")
    replicated, sharded = nn.parallel.DistributedDataParallel(copy.deepcopy(alone)), copy.deepcopy(alone)
    fully_shard(sharded, mesh=mesh())
    batches, saved = torch.randn(RANKS, 3, 128, requires_grad=True), []
    sum(alone(x).square().sum() / RANKS for x in batches).backward()
    for model in (replicated, sharded):
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved[-1].append(x.nbytes) or x, lambda x: x):
            loss = model(batches[dist.get_rank()]).square().sum()
        loss.backward()
        found = [gathered(x.grad) for x in model.parameters()]
        torch.testing.assert_close(found, [x.grad for x in alone.parameters()])
    assert sum(saved[0]) - sum(saved[1]) >= 3 * 128 * 128


def check_fp8_on_shards_of_whole_blocks():
    x, weight = (y.float().detach().requires_grad_() for y in leaves((3, 256), (256, 256)))
    for of_x, of_weight in ((WHOLE, Shard(0)), (Shard(1), Shard(1))):
        ours = tt.linear(spread(x, of_x), spread(weight, of_weight), precision="fp8")
        torch.testing.assert_close(ours.full_tensor(), tt.linear(x, weight, precision="fp8"))


def check_tensor_parallel_modules():
    _, theirs = stacks()
    plan = {name: ColwiseParallel() for name in ("0.fc1", "1.gate_proj", "1.up_proj")}
    plan |= {name: RowwiseParallel() for name in ("0.fc2", "1.down_proj")}
    converted_afterwards = tt.nn.convert(parallelize_module(copy.deepcopy(theirs), mesh(), plan))
    assert type(converted_afterwards[0].fc2) is tt.nn.Linear
    assert_trains_alike(converted_afterwards, theirs, batch_is_split=False)

    ours, theirs = stacks()
    assert_trains_alike(parallelize_module(ours, mesh(), plan), theirs, batch_is_split=False)
    with CommDebugMode() as communication:
        ours(torch.randn(3, 8, dtype=torch.float64))
    assert communication.get_total_counts() == 2  # an all-reduce for each block, and no weight is gathered


def check_a_mesh_of_two_dimensions():
    for sizes in ((1, RANKS), (RANKS, 1)):
        grid = init_device_mesh("cpu", sizes)
        inputs = leaves((2, 5, 7), (9, 7), (9,), (5, 9))
        placements = [Shard(1), Shard(2)], [WHOLE, Shard(1)], [WHOLE] * 2, [WHOLE] * 2
        shards = [distribute_tensor(x.detach(), grid, p) for x, p in zip(inputs, placements, strict=True)]
        torch.testing.assert_close([y.full_tensor() for y in fused_block(*shards)], list(plain_block(*inputs)))


def check_expert_parallelism():
    """Each rank has half of the experts, and skips the other's."""
    x, weights, up, down = inputs = leaves((6, 8), (6, 2), (4, 8, 8), (4, 8, 4))
    index, own = torch.randint(4, (6, 2)), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    local = {"gate_up_proj": up[own], "down_proj": down[own]}
    part = torch.func.functional_call(tt.nn.Experts(2, 8, 4), local, (x, index - own.start, weights))
    whole = grouped.experts(x, weights, up.mT, down.mT, None, None, index)
    found, expected = ([y.detach(), *torch.autograd.grad(y.sum(), inputs)] for y in (part, whole))
    for tensor in found:
        dist.all_reduce(tensor)
    torch.testing.assert_close(found, expected)


def quantized_stack(format):
    """Its rows of scales do not divide evenly between the ranks, and only the last layer trains."""
    layers = nn.Sequential(nn.Linear(64, 48, bias=False), nn.ReLU(), nn.Linear(48, 64, bias=False), nn.Linear(64, 2))
    return tt.nn.convert(layers, quantize=(format, (16, 32)), exclude=["3"])


def assert_same_loss(ours, alone, dtype=torch.float32):
    """Over two steps, each rank having half of the batch."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (ours, alone)]
    for x in torch.randn(2, RANKS, 3, 64):
        found = ours(x[dist.get_rank()]).float().square().mean()
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            expected = alone(x).float().square().mean()
        for loss, optimizer in zip((found, expected), optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.all_reduce(found := found.detach() / RANKS)
        torch.testing.assert_close(found, expected, rtol=1e-5 if dtype == torch.float32 else 1e-2, atol=0)


def check_ddp_sends_quantised_weights_only_at_the_start():
    alone, ours = quantized_stack("int4"), quantized_stack("int4")
    if dist.get_rank() == 0:
        ours = copy.deepcopy(alone)
    ours = nn.parallel.DistributedDataParallel(ours)
    with mock.patch.object(dist, "_broadcast_coalesced", side_effect=AssertionError("it broadcasts")):
        assert_same_loss(ours, alone)


def check_fsdp2_shards_quantised_weights():
    def size(model):
        return sum(getattr(x, "_local_tensor", x).nbytes for x in [*model.parameters(), *model.buffers()])

    for format, dtype in (("int4", torch.float32), ("fp8", torch.bfloat16)):
        ours = copy.deepcopy(alone := quantized_stack(format))
        for module in (ours[0], ours):
            fully_shard(module, mesh=mesh(), mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        assert 0.49 < size(ours) / size(alone) < 0.51
        assert_same_loss(ours, alone, dtype)
        ours[0].unshard()
        assert torch.equal(ours[0].weight.dequantize(), alone[0].weight.dequantize())
        with pytest.raises(ValueError, match="fully_shard"):
            tt.nn.revert(ours)


def check_lora_on_quantised_layers_and_experts_under_fsdp2():
    alone = with_lora(tt.nn.convert(tiny("qwen3_moe", output_router_logits=False), quantize="int4"))
    ours, ids = copy.deepcopy(alone), tokens(RANKS, 3)
    for module in (ours.model.model.layers[0], ours):
        fully_shard(module, mesh=mesh())
    own = ids[dist.get_rank()][None]
    ours(own, labels=own).loss.backward()
    alone(ids, labels=ids).loss.backward()
    found, expected = ([gathered(x.grad) for x in model.parameters() if x.requires_grad] for model in (ours, alone))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def check_quantised_models_of_transformers():
    """They shard, and are saved from a gathered state dict. Tensor and expert parallelism are refused."""
    from transformers.distributed import DistributedConfig
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    ours = copy.deepcopy(alone := tt.nn.convert(tiny("qwen3_moe"), quantize="int4"))
    for module, style in (
        (ours.model.layers[0].self_attn.o_proj, "rowwise"),
        (ours.model.layers[0].mlp.experts, "moe_tp_experts"),
    ):
        with pytest.raises(NotImplementedError, match="tensor or expert parallelism"):
            ALL_PARALLEL_STYLES[style].install_forward(module, mesh())
    for style in (ColwiseParallel(), RowwiseParallel()):
        with pytest.raises(NotImplementedError, match="tensor or expert parallelism"):
            parallelize_module(quantized_stack("int4"), mesh(), {"0": style})
    for module in (ours.model.layers[0], ours):
        fully_shard(module, mesh=mesh())
    state = {name: gathered(x) for name, x in ours.state_dict().items()}
    folder = Path(os.environ["SHARED_FOLDER"]) / "saved"
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="gather its state dict"):
            ours.save_pretrained(folder)
        ours.save_pretrained(folder, state_dict=state)
    dist.barrier()
    torch.testing.assert_close(tt.nn.from_pretrained(folder).state_dict(), alone.state_dict(), rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="tensor or expert parallelism"):
        type(alone).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=RANKS))
    torch.testing.assert_close(*(x(tokens(1), labels=tokens(1)).loss for x in (ours, alone)))


def main(rank, folder):
    """Writes each check's traceback, or null, to a file of this rank's."""
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", SHARED_FOLDER=folder, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS)
    )
    torch.set_num_threads(1)
    store, timeout = (Path(folder) / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS, timeout=timeout)
    failures = {name: None for name in globals() if name.startswith("check_")}
    for name in failures:
        torch.manual_seed(0)
        try:
            globals()[name]()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (Path(folder) / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()
