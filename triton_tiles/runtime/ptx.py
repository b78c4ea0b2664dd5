"""Hopper instructions that Gluon cannot express, as inline PTX.

Gluon's wgmma takes whole tensors, whose sizes are powers of two. Its multicast wants every layout in the kernel spread
over the cluster, and its barriers make all of a partition's warps meet. The compiler orders nothing around these.
"""

import itertools
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gluon import barrier, reinterpret

HAS_ADDRESSES = gl.constexpr(hasattr(gl, "inline_asm"))  # whether a kernel can ask where a buffer lies, as from 3.9 on
_inline_asm: Any = getattr(gl, "inline_asm", None)

# Every operand has a swizzle of 128 bytes, which is also how far a stage goes along K. A matrix descriptor counts in
# units of 16 bytes, and 64 rows of a stage take this many, whichever axis is contiguous.
SLAB = gl.constexpr(512)
PAGE_BYTES = gl.constexpr(1024)  # the alignment of any buffer with a swizzle of 128 bytes


@gluon.constexpr_function
def _scoped(*lines: str) -> str:
    return "\n".join(["{", *lines, "}"])


@gluon.constexpr_function
def _first_thread(warps: int) -> str:
    """Sets the predicate `first` in one thread of a partition."""
    return f"""
        .reg .pred first, elected; .reg .b32 warp;
        mov.u32 warp, %tid.x; and.b32 warp, warp, {32 * (warps - 1)};
        elect.sync _|elected, -1; setp.eq.and.u32 first, warp, 0, elected;"""


@gluon.jit
def _run(text: gl.constexpr, constraints: gl.constexpr, scalars: gl.tuple) -> gl.tensor:
    """Inline PTX on scalars. It must have a result, `$0`, whether or not it sets it."""
    return gl.inline_asm_elementwise(text, constraints, scalars, gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _marking(threads: int) -> str:
    """Writes its own address at the start of every page of shared memory."""
    return _scoped(f"""
        .reg .pred inside; .reg .b32 first, end, page;
        mov.u32 first, global_smem; mov.u32 end, %dynamic_smem_size; add.u32 end, end, first;
        mov.u32 page, %tid.x; mad.lo.u32 page, page, {PAGE_BYTES.value}, first;
        mark: setp.lt.u32 inside, page, end; @inside st.shared.b32 [page], page;
        add.u32 page, page, {PAGE_BYTES.value * threads}; @inside bra mark; // $0""")


@gluon.jit
def address_of(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    """Where a buffer lies in the cluster's shared memory. Call it after `allocate_barriers`, before the buffer is used.

    Before Triton 3.9 a kernel cannot ask. It reads the mark at the buffer's start, which must be that of a page.
    """
    if HAS_ADDRESSES:  # Triton clears the bits that name the program
        text: gl.constexpr = "mov.u32 own, global_smem; and.b32 own, own, 0xFF000000; or.b32 $0, own, $1;"
        return _inline_asm(_scoped(".reg .b32 own;", text), "=r,r", (buffer,), gl.int32)
    else:
        count: gl.constexpr = buffer.numel * buffer.dtype.primitive_bitwidth // 32
        words = reinterpret(buffer, gl.int32, [count, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        return gl.max(words.index(0).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def allocate_barriers(count: gl.constexpr) -> gl.tuple:
    """Room for mbarriers, and its address. Call it before anything else is written to shared memory.

    Before Triton 3.9 it marks every page for `address_of`, and takes a whole one.
    """
    if HAS_ADDRESSES:
        barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
        return barriers, address_of(barriers)
    else:
        page = gl.allocate_shared_memory(gl.int32, [8, PAGE_BYTES // 32], gl.NVMMASharedLayout(128, 32))
        _run(_marking(32 * gl.num_warps()), "=r", ())
        barrier()
        return reinterpret(page, gl.int64, [PAGE_BYTES // 8, 1], mbarrier.MBarrierLayout()), address_of(page)


@gluon.jit
def keep_alive(buffers: gl.tuple) -> None:
    """The compiler would give away the memory of a buffer that only inline PTX uses, through its address."""
    for index in gl.static_range(len(buffers)):
        buffers[index]._keep_alive()


@gluon.jit
def sync_warp() -> None:
    """For the end of a branch in which one lane loads. Without it the warp diverges round the load, for some 30 ns."""
    _run("bar.warp.sync -1; // $0", "=r", ())


@gluon.jit
def cluster_barrier() -> None:
    """Every warp of the cluster must come here, whatever its partition. It orders only the making of mbarriers."""
    fence: gl.constexpr = "fence.mbarrier_init.release.cluster; // $0"
    _run(_scoped(fence, "barrier.cluster.arrive.relaxed.aligned;", "barrier.cluster.wait.aligned;"), "=r", ())


@gluon.jit
def initialize_barrier(address: gl.tensor, arrivals: gl.tensor) -> None:
    """For a number of arrivals that need not be a constant."""
    instruction: gl.constexpr = "@first mbarrier.init.shared::cta.b64 [$1], $2; // $0"
    _run(_scoped(_first_thread(gl.num_warps()), instruction), "=r,r,r", (address, arrivals))


@gluon.jit
def wait(address: gl.tensor, phase: gl.tensor) -> None:
    attempt: gl.constexpr = "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2; // $0"
    _run(_scoped(".reg .pred done;", attempt, "@!done bra.uni retry;"), "=r,r,r", (address, phase))


@gluon.jit
def expect(address: gl.tensor, count: gl.tensor) -> None:
    """Arrive once, and expect a number of bytes that need not be a constant."""
    arrival: gl.constexpr = "@first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; // $0"
    _run(_scoped(_first_thread(gl.num_warps()), arrival), "=r,r,r", (address, count))


@gluon.jit
def arrive(address: gl.tensor) -> None:
    """Each warp arrives once."""
    # Not by the lane's number, which ptxas may read again at every step while the warp waits for it.
    election: gl.constexpr = ".reg .pred chosen; elect.sync _|chosen, -1; // $0"
    _run(_scoped(election, "@chosen mbarrier.arrive.shared::cta.b64 _, [$1];"), "=r,r", (address,))


@gluon.jit
def remote_address(address: gl.tensor, programs: gl.tensor) -> gl.tensor:
    """For a warp's nth lane, the same place in the nth of a cluster's `programs`, or 0 if there is none.

    It passes for a scalar, but differs between lanes. A lone program keeps its own `address`, as it may be launched in
    a pair. Were it to go by the thread's number, Triton 3.6's ptxas would take some whole kernels for divergent.
    """
    text: gl.constexpr = """
        .reg .pred chosen; .reg .b32 rank, remote; mov.u32 rank, %laneid;
        setp.lt.u32 chosen, rank, $2; selp.u32 remote, $1, 0, chosen;
        setp.gt.and.u32 chosen, $2, 1, chosen; @chosen mapa.shared::cluster.u32 remote, $1, rank; mov.b32 $0, remote;"""
    return _run(_scoped(text), "=r,r,r", (address, programs))


@gluon.jit
def arrive_remotely(address: gl.tensor, offset: gl.tensor) -> None:
    """Each lane that has a `remote_address` arrives at the barrier that is `offset` bytes past it."""
    text: gl.constexpr = """
        .reg .pred chosen; .reg .b32 remote; setp.ne.u32 chosen, $1, 0; add.u32 remote, $1, $2; // $0
        @chosen mbarrier.arrive.shared::cluster.b64 _, [remote];"""
    _run(_scoped(text), "=r,r,r", (address, offset))


@gluon.jit
def _at_turn(instruction: gl.constexpr) -> None:
    """A program's first two warpgroups each wait at a named barrier, 8 or 9. A lone warpgroup passes freely."""
    if gl.num_warps() == 8:
        group: gl.constexpr = ".reg .b32 group, name; mov.u32 group, %tid.x; shr.u32 group, group, 7; // $0"
        _run(_scoped(group, instruction), "=r", ())


@gluon.jit
def start_turns() -> None:
    """Give the first warpgroup its turn, once in a kernel. Each then alternates `await_turn` and `pass_turn`."""
    _at_turn(".reg .pred second; setp.ne.u32 second, group, 0; @second bar.arrive 8, 256;")


@gluon.jit
def await_turn() -> None:
    _at_turn("add.u32 name, 8, group; bar.sync name, 256;")


@gluon.jit
def pass_turn() -> None:
    _at_turn("sub.u32 name, 9, group; bar.arrive name, 256;")


@gluon.constexpr_function
def _multicast(parameter: str, block: list, bits: int, warps: int) -> str:
    lines = [_first_thread(warps), "// $0"]
    lines.append(".reg .b64 map; .reg .b16 mask; .reg .b32 column; cvt.u16.u32 mask, $3;")
    lines.append(f"mov.b64 map, {parameter}; cvta.param.u64 map, map;")
    box, outer = 1024 // bits, ", ".join(f"${number}" for number in range(len(block) + 2, 3, -1))
    for piece in range(block[-1] // box):  # a box is one swizzle wide
        lines.append(f"add.s32 column, ${len(block) + 3}, {piece * box};")
        lines.append(
            f"@first cp.async.bulk.tensor.{len(block)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            f".multicast::cluster [$1+{piece * block[-2] * 128}], [map, {{column, {outer}}}], [$2], mask;"
        )
    return _scoped(*lines)


@gluon.constexpr_function
def _on_scalars(count: int) -> str:
    return "=r" + ",r" * count


@gluon.jit
def multicast_load(
    parameter: gl.constexpr,
    at: gl.tuple,
    target: gl.tensor,
    full: gl.tensor,
    mask: gl.tensor,
    like: gl.shared_memory_descriptor,
) -> None:
    """Load a block into those programs of the cluster that have a bit in `mask`.

    Its tensor map is the kernel's `parameter` of this name. `target` and `full` are addresses, and the block has the
    shape and the type of `like`.
    """
    bits: gl.constexpr = like.dtype.primitive_bitwidth
    text: gl.constexpr = _multicast(parameter, like.shape, bits, gl.num_warps())
    _run(text, _on_scalars(len(at) + 3), (target, full, mask) + at)  # noqa: RUF005 - Triton has no star here


@gluon.jit
def matrix_start(address: gl.tensor) -> gl.tensor:
    """An address as a matrix descriptor counts. The shuffle tells ptxas that a warp's lanes agree on it."""
    return _run("bfe.u32 $0, $1, 4, 14; shfl.sync.idx.b32 $0, $0, 0, 31, -1;", "=r,r", (address,))


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same int32, of which LLVM knows nothing. It does not unroll a loop that counts with it."""
    return _run("mov.b32 $0, $1;", "=r,r", (value,))


@gluon.jit
def warpgroup() -> gl.tensor:
    """The warpgroup's number in the program, with the same shuffle."""
    return _run("mov.u32 $0, %tid.x; shr.u32 $0, $0, 7; shfl.sync.idx.b32 $0, $0, 0, 31, -1;", "=r", ())


@gluon.constexpr_function
def _registers(tensor: gl.tensor, warps: int) -> int:
    return int(tensor.numel) // (32 * warps)


@gluon.constexpr_function
def _in_place(registers: int, others: int) -> str:
    """The constraints for floats that change in place, and then for integers."""
    return ",".join([*["=f"] * registers, *map(str, range(registers)), *"r" * others])


@gluon.constexpr_function
def _types(sums: tuple) -> tuple:
    return tuple(x.dtype for x in sums)


@gluon.jit
def _on_accumulators(text: gl.constexpr, sums: gl.tuple, scalars: gl.tuple) -> gl.tuple:
    """Inline PTX that sees all of a lane's elements at once, as one pack of each tensor. The `sums` have one shape.

    Its operands are their registers as results, the same as inputs, and a pack of copies of each scalar.
    """
    pack: gl.constexpr = _registers(sums[0], gl.num_warps())
    constraints: gl.constexpr = _in_place(len(sums) * pack, len(scalars) * pack)
    return gl.inline_asm_elementwise(text, constraints, sums + scalars, _types(sums), is_pure=False, pack=pack)


@gluon.constexpr_function
def _wgmmas(sums: tuple, warps: int, dtype: gl.dtype, k_major: tuple, width: int, quarters: tuple) -> str:
    bands = int(sums[0].shape[0]) // (16 * warps)  # of rows, each of which the warpgroups cover once
    count = int(sums[0].shape[1]) // 2  # of a tensor's registers, in each band
    pack = bands * count
    kind, transposes = "bf16" if dtype.is_bf16() else "f16", ", ".join("0" if x else "1" for x in k_major)
    lines = [".reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for step, band in itertools.product(map(int, quarters), range(bands)):
        for index, name in enumerate("ab"):
            skipped = band * warps // 4 * SLAB.value if name == "a" else 0
            low = skipped + (2 * step if k_major[index] else SLAB.value // 4 * step + (SLAB.value << 16))
            lines.append(f"add.s32 low, ${(2 * len(sums) + index) * pack}, {low};")
            lines.append(f"mov.b64 {name}, {{low, 0x40000040}};")  # the swizzle, and the stride of eight rows
        own = [f"${tensor * pack + band * count + i}" for tensor in range(len(sums)) for i in range(count)]
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{', '.join(own[: width // 2])}}}, "
            f"a, b, 1, 1, 1, {transposes};"
        )
    return _scoped(*lines, "wgmma.commit_group.sync.aligned;")


@gluon.jit
def wgmma(
    sums: gl.tuple,
    starts: gl.tuple,
    dtype: gl.constexpr,
    k_major: gl.constexpr,
    width: gl.constexpr,
    quarters: gl.constexpr,
) -> gl.tuple:
    """Start adding some `quarters` along K of a stage's product to the first `width` columns of `sums` side by side.

    `starts` and `k_major` have an entry for A and one for B. A starts at this warpgroup's first slab.
    """
    return _on_accumulators(_wgmmas(sums, gl.num_warps(), dtype, k_major, width, quarters), sums, starts)


@gluon.jit
def wgmma_wait(pending: gl.constexpr, sums: gl.tuple, label: gl.constexpr = 0) -> gl.tuple:
    """Wait for all but the last `pending` calls of `wgmma`.

    LLVM merges the like waits of two branches, and ptxas then serialises their wgmmas. A `label` keeps them apart.
    """
    text: gl.constexpr = f"wgmma.wait_group.sync.aligned {pending}; // {label}"
    return _on_accumulators(text, sums, ())
