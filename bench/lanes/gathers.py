"""In a grouped product on Hopper, is each gathered element copied by the producer's thread that the model names?"""

import torch

from bench.lanes import probes
from bench.lanes.comparison import Figures, judge
from bench.lanes.owners import model_for
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.inspection.tile_copy import run
from triton_tiles.plans.job import Job
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.spec import GemmSpec, Groups, K, M, Operand, Term
from triton_tiles.plans.strided import Strided
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import Device, describe_device
from triton_tiles.runtime.plan import Plan

ROWS, WIDTH, OTHER_WIDTH = 256, 200, 136
# The ragged axis, the gathered operand, and the tile of it that a stage holds.
CASES = {"rows of A": (M, "a", (128, 64)), "K of B": (K, "b", (64, 256))}


def inputs(name: str, device: str) -> list[torch.Tensor]:
    """The source of the rows, the other operand, the offsets of one group, and a permutation."""
    generator = torch.Generator().manual_seed(0)
    shapes = (ROWS, WIDTH), (1, WIDTH, OTHER_WIDTH) if CASES[name][0] == M else (ROWS, OTHER_WIDTH)
    operands = [torch.randint(-3, 4, shape, generator=generator).bfloat16() for shape in shapes]
    return [
        x.to(device) for x in (*operands, torch.tensor([ROWS]).int(), torch.randperm(ROWS, generator=generator).int())
    ]


def plan(name: str, tensors: list[torch.Tensor], device: Device) -> Plan:
    source, other, offsets, index = (
        Strided(slot, x.dtype, tuple(x.shape), x.stride()) for slot, x in enumerate(tensors)
    )
    rows = Operand(source, rows=index)
    term = Term(rows, (Operand(other),)) if CASES[name][0] == M else Term(Operand(other.transposed()), (rows,))
    operands, settings = GemmSpec((term,), Groups(offsets)).encode()
    job = Job(device, tuple(operands), (), identity(torch.float32, torch.float32), settings)
    return plan_gemm(job, HopperConfig(128, 256))


def check_gather(name: str) -> Figures:
    tensors, device = inputs(name, "cuda"), describe_device(torch.device("cuda", 0))
    planned = plan(name, tensors, device)
    buffers = tensors + [
        torch.zeros(x.shape, dtype=x.dtype, device="cuda") for x in planned.results + planned.workspaces
    ]
    listing, product = planned.launches
    run(listing, buffers)
    threads, (*_, result, _) = probes.accessing_threads(product, buffers)
    model = model_for(Variant.of(product).compile(device.arch), "load", CASES[name][2])
    source, other, _, index = (x.cpu() for x in tensors)
    rows, other = source[index].float(), other.float()
    expected = rows @ other[0] if CASES[name][0] == M else other.t() @ rows
    parts = {
        # The producer is the last warpgroup.
        "rows": judge(model, threads[0][index.numpy()] - 2 * model.threads),
        "product": {"passed": torch.equal(result.cpu().view_as(expected), expected)},
    }
    return {"passed": all(part["passed"] for part in parts.values()), **parts}
