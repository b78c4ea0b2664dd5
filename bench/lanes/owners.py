"""In the real GEMM kernels, is each element loaded and accumulated by the thread that the model names?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bench.lanes import probes
from bench.lanes.comparison import Figures, judge
from triton_tiles import lanes
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.inspection.compiled_layouts import compiled_layouts
from triton_tiles.inspection.tile_copy import run
from triton_tiles.plans.job import Job
from triton_tiles.plans.product.plan import plan_gemm
from triton_tiles.plans.product.portable.config import PortableConfig
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.sm90.quantized import SCALED_BLOCK, activation_storage
from triton_tiles.plans.product.spec import FORMATS, GemmSpec, Operand, Storage, Term
from triton_tiles.plans.strided import Strided, ceil_div
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import Device, describe_device
from triton_tiles.runtime.listings import placements
from triton_tiles.runtime.plan import Launch, Plan


@dataclass(frozen=True)
class Gemm:
    """A product with an fp32 result. `layouts` has "r" for a row-major operand and "c" for a column-major one."""

    mnk: tuple[int, int, int]
    dtype: torch.dtype
    layouts: str
    config: PortableConfig | HopperConfig

    @property
    def role(self) -> str:
        """Of the tile in whose layout the epilogue runs."""
        return "store" if getattr(self.config, "epilogue_warps", False) else "accumulator"

    @property
    def portable(self) -> bool:
        return isinstance(self.config, PortableConfig)

    def model(self, compiled: Any) -> lanes.LaneMap:
        """Of the sums that the epilogue gets. Slices of K are added up first, and the first warps store them."""
        if isinstance(self.config, HopperConfig) and self.config.rows < 16 * self.config.consumer_warps:
            return lanes.MmaAccumulator((self.config.rows, 16), (self.config.rows // 16, 1))
        return model_for(compiled, self.role)

    def buffers(self, device: str) -> list[torch.Tensor]:
        """Small integers, whose product is exact, and room for it."""
        m, n, k = self.mnk
        generator = torch.Generator().manual_seed(0)
        operands = [torch.randint(-3, 4, shape, generator=generator).to(self.dtype) for shape in ((m, k), (k, n))]
        operands = [
            x if order == "r" else x.t().contiguous().t() for x, order in zip(operands, self.layouts, strict=True)
        ]
        return [x.to(device) for x in (*operands, torch.zeros(m, n))]

    def plan(self, job: Job) -> Plan:
        _, settings = GemmSpec.decode(job.operands, ())._replace(fast_accum=self.role == "store").encode()
        return plan_gemm(job._replace(settings=settings), self.config)

    def launch(self, buffers: list[torch.Tensor], device: Device) -> Launch:
        operands = tuple(Strided(slot, x.dtype, tuple(x.shape), x.stride()) for slot, x in enumerate(buffers[:-1]))
        (launch,) = self.plan(Job(device, operands, (), identity(torch.float32, torch.float32))).launches
        expected = "portable_gemm" if self.portable else "hopper_gemm"
        if launch.kernel.__name__ != expected:
            raise RuntimeError(f"this case is for {expected}, but the plan says: {launch.why}")
        return launch


@dataclass(frozen=True)
class QuantizedGemm(Gemm):
    """The same with B stored as a weight in fp8, whose scales are ones. A is block fp8 too if that is its `dtype`."""

    block_rows: int = SCALED_BLOCK  # of B

    def buffers(self, device: str) -> list[torch.Tensor]:
        (m, n, k), (a, b, result) = self.mnk, super().buffers(device)
        rows = [ceil_div(n, self.block_rows), *[m] * (self.dtype.itemsize == 1)]
        scales = [torch.ones(count, ceil_div(k, SCALED_BLOCK), device=device) for count in rows]
        return [a, b.t().to(torch.float8_e4m3fn), *scales, result]

    def plan(self, job: Job) -> Plan:
        storage = Storage(FORMATS["fp8"], self.block_rows, SCALED_BLOCK, self.mnk[2], 0)
        a, b, of_b, *of_a = job.operands
        left = Operand(a, activation_storage(self.mnk[2]), of_a) if of_a else Operand(a)
        operands, settings = GemmSpec((Term(left, (Operand(b, storage, [of_b]).mT,)),)).encode()
        return plan_gemm(job._replace(operands=tuple(operands), settings=settings), self.config)


@dataclass(frozen=True)
class Int4Gemm(Gemm):
    """The same with B stored as a weight in int4, whose scales are ones."""

    def buffers(self, device: str) -> list[torch.Tensor]:
        (_, n, k), (a, b, result) = self.mnk, super().buffers(device)
        codes = (b.t() + 8).to(torch.uint8).contiguous()
        return [a, codes[:, ::2] | codes[:, 1::2] << 4, a.new_ones(n, ceil_div(k, SCALED_BLOCK)), result]

    def plan(self, job: Job) -> Plan:
        a, b, scales = job.operands
        weight = Operand(b, Storage(FORMATS["int4"], 1, SCALED_BLOCK, self.mnk[2], 0), [scales])
        operands, settings = GemmSpec((Term(Operand(a), (weight.mT,)),)).encode()
        return plan_gemm(job._replace(operands=tuple(operands), settings=settings), self.config)


# Every shape is ragged on all three axes. A's tile and B's differ in shape, which tells their layouts apart.
PORTABLE = {
    "portable, bf16, 16-byte loads": Gemm((200, 264, 104), torch.bfloat16, "rc", PortableConfig((64, 128, 32))),
    "portable, fp16, unaligned": Gemm((75, 139, 101), torch.float16, "cr", PortableConfig((32, 64, 16))),
    "portable, fp32": Gemm((137, 75, 53), torch.float32, "rr", PortableConfig((64, 32, 16))),
}
# The last tiles are nearly full. An emptier one would move back over its neighbour, and elements have two owners then.
HOPPER = {
    "Hopper, 128×256": Gemm((376, 504, 136), torch.bfloat16, "rc", HopperConfig(128, 256)),
    "Hopper, 128×192, two panels": Gemm((376, 568, 136), torch.bfloat16, "cc", HopperConfig(128, 192)),
    # With more tiles than multiprocessors, the second consumer has work too.
    "Hopper, 128×128, ping-pong": Gemm((1528, 1784, 136), torch.bfloat16, "rc", HopperConfig(128, 128, consumers=2)),
    # Its sums are rounded to bf16, so K is short.
    "Hopper, epilogue warps": Gemm((376, 504, 72), torch.bfloat16, "rc", HopperConfig(128, 256, epilogue_warps=True)),
    "Hopper, 64×128": Gemm((184, 248, 136), torch.float16, "rr", HopperConfig(64, 128)),
    "Hopper, 128×64, swapped": Gemm((184, 376, 136), torch.bfloat16, "rc", HopperConfig(128, 64, swapped=True)),
    "Hopper, dequantising": QuantizedGemm((184, 376, 272), torch.bfloat16, "rc", HopperConfig(128, 64, swapped=True)),
    "Hopper, int4 by mma.sync": Int4Gemm(
        (15, 376, 288), torch.bfloat16, "rc", HopperConfig(128, 16, swapped=True, occupancy=2)
    ),
    "Hopper, sliced-K": Int4Gemm(
        (15, 184, 768), torch.bfloat16, "rc", HopperConfig(64, 16, swapped=True, sliced_k=True)
    ),
    "Hopper, 32 rows": Int4Gemm((15, 88, 768), torch.bfloat16, "rc", HopperConfig(32, 16, swapped=True, occupancy=2)),
    "Hopper, block-scaled": QuantizedGemm((376, 504, 272), torch.float8_e4m3fn, "rc", HopperConfig(128, 128)),
    "Hopper, block-scaled, two slices, a scale for each column": QuantizedGemm(
        (376, 504, 272), torch.float8_e4m3fn, "rc", HopperConfig(128, 256), block_rows=1
    ),
    "Hopper, 256×88, swapped, multicast": Gemm(
        (261, 504, 136), torch.bfloat16, "rr", HopperConfig(256, 88, swapped=True, inline_ptx=True, cluster=(2, 1))
    ),
    "Hopper, 192×192, three bands": Gemm(
        (376, 568, 136), torch.bfloat16, "cr", HopperConfig(192, 192, inline_ptx=True)
    ),
}
CASES = PORTABLE | HOPPER


def model_for(compiled: Any, role: str, shape: tuple[int, ...] | None = None) -> lanes.LaneMap:
    """The model that `explain` shows for these tiles. Where there are several, they must name the same threads."""
    found = [x for x in compiled_layouts(compiled) if x.role == role and shape in (None, x.shape)]
    models = [layout.model for layout in found if layout.model]
    if not models or len(models) < len(found) or not all(same_owners(models[0], other) for other in models):
        raise RuntimeError(f"expected one modelled layout for the {role}, found {found}")
    return models[0]


def same_owners(first: lanes.LaneMap, second: lanes.LaneMap) -> bool:
    """Whether they agree when each is repeated to cover the other."""
    rows, columns = np.indices(np.maximum(first.tile, second.tile).tolist())
    return np.array_equal(*(x.owner_grid()[rows % x.tile[0], columns % x.tile[1]] for x in (first, second)))


def layouts_around_probe(original: Any, probed: Any) -> Figures:
    """From the two TTGIRs: the kernel's own layouts must be as they were."""
    before, after = placements(original), placements(probed)
    added = [each for each in after if each.role == "assembly" and each not in before]
    return {
        "passed": before == [each for each in after if each not in added],
        "before": [f"{each.role} {each.shape} {each.encoding}" for each in before],
        "after": [f"{each.role} {each.shape} {each.encoding}" for each in after],
    }


def check_loads(name: str) -> Figures:
    buffers, device = CASES[name].buffers("cuda"), describe_device(torch.device("cuda", 0))
    launch = CASES[name].launch(buffers, device)
    original = Variant.of(launch).compile(device.arch)
    probed = Variant.of(probes.with_access_probe(launch, buffers, device.arch)).compile(device.arch)
    threads, (*_, result) = probes.accessing_threads(launch, buffers)
    rows, columns, depth = launch.arguments[launch.kernel.arg_names.index("tile")]
    parts = {
        "a": judge(model_for(original, "load", (rows, depth)), threads[0]),
        "b": judge(model_for(original, "load", (depth, columns)), threads[1]),
        "ttgir_identical": {"passed": original.asm["ttgir"] == probed.asm["ttgir"]},
        "product": _product(name, result.cpu().numpy()),
    }
    return {"passed": all(part["passed"] for part in parts.values()), **parts}


def check_accumulators(name: str) -> Figures:
    buffers, device = CASES[name].buffers("cuda"), describe_device(torch.device("cuda", 0))
    launch = CASES[name].launch(buffers, device)
    probe = probes.with_accumulator_probe(launch)
    original, probed = (Variant.of(each).compile(device.arch) for each in (launch, probe))
    run(probe, buffers)
    product, threads = np.divmod(buffers[-1].cpu().numpy().astype(np.int64), probes.THREAD_LIMIT)
    model = CASES[name].model(original)
    if getattr(CASES[name].config, "swapped", False):
        threads = threads.T
    # A warp-specialised kernel may have several consumers, each of which the model describes.
    consumers, threads = (0, threads) if CASES[name].portable else np.divmod(threads, model.threads)
    parts = {
        "accumulator": judge(model, threads) | {"consumers": np.unique(consumers).tolist()},
        "layouts_unchanged": layouts_around_probe(original, probed),
        "product": _product(name, product),
    }
    return {"passed": all(part["passed"] for part in parts.values()), **parts}


def _product(name: str, found: np.ndarray) -> Figures:
    """The probed kernel must still multiply."""
    a, b = (x.double().numpy() for x in Gemm.buffers(CASES[name], "cpu")[:2])
    wrong = int((a @ b != found).sum())
    return {"passed": wrong == 0, "wrong_elements": wrong}
