"""The Hopper kernel's pipeline: a ring of shared-memory stages that a producer fills and consumers empty."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...runtime.frontend import aggregate, inspecting, is_none, is_tuple
from ...runtime.gluon import reinterpret
from .shared_memory import bytes_of, make_barriers, matrix_layout, stacked

BARRIER_BYTES = gl.constexpr(8)


class KernelSchedule(NamedTuple):
    """The tile, the pipeline's depth, the number of consumers, the producer's warps, and the programs that multicast.

    One consumer is a warpgroup, or two cooperative ones that share a tile. Two consumers are a ping-pong: they take
    alternate tiles, and one's store stage overlaps the other's main loop.

    A tile of 192 rows is cut into three `bands`, each with a warpgroup and a store stage of its own.

    The operands that are `constant` are loaded before earlier kernels have ended: 0 is A, and the panels of B follow.
    """

    tile: tuple[int, int, int]
    stages: int
    consumers: int
    producer_warps: int
    cluster: Any
    constant: tuple[int, ...] = ()
    bands: int = 1
    epilogue_warps: bool = False


class Multicast(NamedTuple):
    """Stands in for a descriptor whose blocks may go to several programs of a cluster. PTX knows it as `parameter`."""

    descriptor: Any
    parameter: Any


class Link(NamedTuple):
    """The descriptors that take a panel's place from `k_start` on. Those that are `absent` count as zeros."""

    k_start: Any
    descriptors: tuple[Any, ...]
    absent: tuple[bool, ...]


class Panel(NamedTuple):
    """The strip of an operand that one wgmma reads, `start` rows (of A) or columns (of B) into the tile.

    Tensors have power-of-two sizes, so a tile 192 wide is two panels. In inline PTX it is one, of several blocks, and
    only its `trimmed_width` may be in use. A gated pair of weights is one panel with two descriptors, whose blocks lie
    side by side and so share a wgmma. Of a `gathered` panel, the descriptor gives only the layout in shared memory.
    A quantised panel has `BlockScales` for each descriptor.
    """

    descriptors: tuple[Any, ...]
    k_major: bool
    start: int
    width: int
    links: tuple[Link, ...] = ()
    gathered: Any = None
    scales: tuple[Any, ...] = ()
    trimmed_width: Any = None


@gluon.constexpr_function
def _operand_shape(block: list, width: int, k_major: bool) -> list:
    return [width, block[-1]] if k_major else [block[-2], width]


@gluon.constexpr_function
def _blocks_in(width: int, block: list, k_major: bool) -> int:
    return -(-width // block[-2 if k_major else -1])


@aggregate
class PanelBuffer:
    """One panel's share of every stage: as TMA's blocks, and the same memory as wgmma's operands.

    Only a `ClusterPipeline` finds its `addresses`, for inline PTX: its own, and that of the first stage's barrier.
    In a cluster, the `sharers` all get the same blocks.
    """

    panel: Panel
    blocks: gl.shared_memory_descriptor
    operands: gl.shared_memory_descriptor
    blocks_per_stage: gl.constexpr
    addresses: gl.tuple
    sharers: Any

    @gluon.jit
    def operand(self, stage: gl.tensor, k_last: gl.constexpr) -> gl.shared_memory_descriptor:
        if self.panel.k_major == k_last:
            return self.operands.index(stage)
        else:
            return self.operands.index(stage).permute((1, 0))

    @gluon.jit
    def addresses_of(self, block: gl.tensor, stage: gl.tensor) -> gl.tuple:
        """Of one of the `blocks`, and of the barrier that says that its stage is full."""
        block_bytes: gl.constexpr = bytes_of((self.blocks,)) // self.blocks.shape[0]
        return self.addresses[0] + block * block_bytes, self.addresses[1] + stage * BARRIER_BYTES


@gluon.jit
def make_buffer(panel: Panel, stages: gl.constexpr) -> PanelBuffer:
    source = panel.descriptors[0].descriptor if is_tuple(panel.descriptors[0]) else panel.descriptors[0]
    count: gl.constexpr = _blocks_in(panel.width, source.block_shape, panel.k_major)
    blocks = gl.allocate_shared_memory(source.dtype, stacked(stages * count, source.block_shape), source.layout)
    if panel.width & (panel.width - 1) != 0:  # no tensor has that width
        return PanelBuffer(panel, blocks, blocks, count, (), None)
    else:
        shape: gl.constexpr = stacked(stages, _operand_shape(source.block_shape, panel.width, panel.k_major))
        operands = reinterpret(blocks, source.dtype, shape, matrix_layout(source.layout))
        return PanelBuffer(panel, blocks, operands, count, (), None)


@inspecting
def _is_gathered(buffer: PanelBuffer) -> bool:
    return not is_none(buffer.panel.gathered)


@aggregate
class PipelineState:
    """A position in the ring: a stage, and the phase to wait for at its barrier. The phase flips at each wrap."""

    stage: gl.tensor
    phase: gl.tensor
    stages: gl.constexpr

    @gluon.jit
    def next(self) -> "PipelineState":
        wraps = self.stage == self.stages - 1
        return PipelineState(gl.where(wraps, 0, self.stage + 1), self.phase ^ wraps, self.stages)

    @gluon.jit
    def advance(self, steps: gl.tensor) -> "PipelineState":
        """The same as `next`, `steps` times."""
        stage = self.stage + steps
        return PipelineState(stage % self.stages, self.phase ^ (stage // self.stages & 1), self.stages)


@aggregate
class Pipeline:
    """The stages, each with a barrier that says it is full and one that says it is empty.

    TMA is slower to write zeros than data. So where A has few rows, only `a_quarters` of its block are loaded, and
    the rest holds whatever it held. That spoils only rows of the result that are never stored. None means all.
    """

    a: PanelBuffer
    bs: gl.tuple
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    stages: gl.constexpr
    a_quarters: gl.tensor

    @gluon.jit
    def producer_start(self) -> PipelineState:
        """The producer's first state. A wait for phase 1 of a new barrier succeeds, so the ring starts out empty."""
        return PipelineState(gl.to_tensor(0), gl.to_tensor(1), self.stages)

    @gluon.jit
    def consumer_start(self) -> PipelineState:
        return PipelineState(gl.to_tensor(0), gl.to_tensor(0), self.stages)

    @gluon.jit
    def producer_acquire(self, state: PipelineState) -> gl.shared_memory_descriptor:
        """Wait until the stage is empty. Returns the barrier that its loads must signal."""
        mbarrier.wait(self.empty.index(state.stage), state.phase)
        full = self.full.index(state.stage)
        a_bytes: gl.constexpr = 0 if _is_gathered(self.a) else bytes_of((self.a.blocks,)) // self.stages
        b_bytes: gl.constexpr = 0 if _is_gathered(self.bs[0]) else bytes_of([b.blocks for b in self.bs]) // self.stages
        if self.a_quarters is None:
            mbarrier.expect(full, a_bytes + b_bytes)
        else:
            for quarters in gl.static_range(1, 5):  # the count must be a constant
                mbarrier.expect(full, a_bytes * quarters // 4 + b_bytes, pred=self.a_quarters == quarters)
        return full

    @gluon.jit
    def acquired(self, state: PipelineState) -> gl.shared_memory_descriptor:
        """The same barrier, for more loads into a stage that has been acquired."""
        return self.full.index(state.stage)

    @gluon.jit
    def producer_tail(self, state: PipelineState) -> None:
        """No other program reaches into this one, so there is nothing to wait for."""

    @gluon.jit
    def consumer_wait(self, state: PipelineState) -> None:
        mbarrier.wait(self.full.index(state.stage), state.phase)
        # cp.async writes through the generic proxy, and wgmma reads through the async one. The fence between them must
        # follow the writes, and only a consumer sees those end.
        if _is_gathered(self.a) or _is_gathered(self.bs[0]):
            fence_async_shared()

    @gluon.jit
    def consumer_release(self, state: PipelineState) -> None:
        mbarrier.arrive(self.empty.index(state.stage))


@gluon.jit
def make_pipeline(a: Panel, a_quarters: gl.tensor, b_panels: gl.tuple, schedule: KernelSchedule) -> Pipeline:
    stages: gl.constexpr = schedule.stages
    a_buffer, b_buffers = make_buffer(a, stages), [make_buffer(panel, stages) for panel in b_panels]
    gathered: gl.constexpr = _is_gathered(a_buffer) + _is_gathered(b_buffers[0]) * len(b_buffers)
    full = make_barriers(stages, 1 + gathered * schedule.producer_warps * 32)  # TMA's bytes, and each lane's copies
    return Pipeline(a_buffer, b_buffers, full, make_barriers(stages), stages, a_quarters)


@aggregate
class OrderBarrier:
    """Makes two ping-pong consumers run their main loops in turn, consumer 0 first. One consumer passes freely.

    Besides keeping the tensor cores busy, this keeps a consumer from waiting at a stage two phases early, which a
    barrier could not tell from the phase before.
    """

    barriers: gl.shared_memory_descriptor
    consumers: gl.constexpr

    @gluon.jit
    def wait(self, consumer: gl.constexpr, tiles_done: gl.tensor) -> None:
        if self.consumers == 2:
            mbarrier.wait(self.barriers.index(consumer), (tiles_done & 1) ^ (1 - consumer))

    @gluon.jit
    def arrive(self, consumer: gl.constexpr) -> None:
        if self.consumers == 2:
            mbarrier.arrive(self.barriers.index(1 - consumer))


@gluon.jit
def make_order_barrier(consumers: gl.constexpr) -> OrderBarrier:
    return OrderBarrier(make_barriers(2) if consumers == 2 else 0, consumers)
