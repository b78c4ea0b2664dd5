"""A pipeline in inline PTX, whose stages may be filled by any program of a cluster.

Each consumer warp releases a stage on its own, in every program, so warpgroups never wait for each other.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...runtime import ptx
from ...runtime.frontend import aggregate, is_none, rearranging, replaced
from ...runtime.gluon import barrier
from .cluster import log_size, sharers_of_operands
from .pipeline import BARRIER_BYTES, KernelSchedule, Panel, PanelBuffer, PipelineState, make_buffer


@aggregate
class ClusterPipeline:
    """As `Pipeline`. A stage is full once `stage_bytes` have come, and empty once the whole cluster has read it.

    The `barriers` start at `address`: first each stage's that says it is full, and then those that say it is empty.
    """

    a: Any  # a `PanelBuffer` or a `PackedBuffer`, or for block fp8 a `ScaledBuffer`, as each of `bs` then is
    bs: gl.tuple
    barriers: gl.shared_memory_descriptor
    address: gl.tensor
    stages: gl.constexpr
    stage_bytes: gl.tensor
    programs: gl.tensor  # of the cluster, or None

    @gluon.jit
    def full(self, state: PipelineState) -> gl.tensor:
        return self.address + state.stage * BARRIER_BYTES

    @gluon.jit
    def empty(self, state: PipelineState) -> gl.tensor:
        return self.full(state) + self.stages * BARRIER_BYTES

    @gluon.jit
    def join_cluster(self) -> None:
        """The other programs' barriers must exist. Every warp comes here, also one that has nothing else to do."""
        if self.programs > 1:
            ptx.cluster_barrier()

    @gluon.jit
    def start(self, phase: gl.constexpr) -> PipelineState:
        if self.programs is not None:
            self.join_cluster()
        return PipelineState(gl.to_tensor(0), gl.to_tensor(phase), self.stages)

    @gluon.jit
    def producer_start(self) -> PipelineState:
        return self.start(1)

    @gluon.jit
    def consumer_start(self) -> PipelineState:
        return self.start(0)

    @gluon.jit
    def await_empty(self, state: PipelineState) -> None:
        ptx.wait(self.empty(state), state.phase)
        barrier()  # or a warp that loads nothing could fall a whole phase behind

    @gluon.jit
    def producer_acquire(self, state: PipelineState) -> gl.shared_memory_descriptor:
        self.await_empty(state)
        ptx.expect(self.full(state), self.stage_bytes)
        return self.acquired(state)

    @gluon.jit
    def acquired(self, state: PipelineState) -> gl.shared_memory_descriptor:
        return self.barriers.index(state.stage)

    @gluon.jit
    def producer_tail(self, state: PipelineState) -> None:
        """Keep this program's shared memory alive until the others have arrived at its barriers for the last time."""
        if self.programs is not None:
            for _ in range(gl.where(self.programs > 1, self.stages, 0)):
                self.await_empty(state)
                state = state.next()
            ptx.keep_alive((self.a.blocks, self.bs[0].blocks, self.barriers))

    @gluon.jit
    def consumer_wait(self, state: PipelineState) -> None:
        ptx.wait(self.full(state), state.phase)

    @gluon.jit
    def remote_empty(self) -> gl.tensor:
        """In a cluster, where a consumer releases the first stage. It finds that once, ahead of its main loop."""
        if self.programs is None:
            return 0
        else:
            return ptx.remote_address(self.address + self.stages * BARRIER_BYTES, self.programs)

    @gluon.jit
    def consumer_release(self, state: PipelineState, remote_empty: gl.tensor = None, is_held: gl.tensor = True) -> None:
        if self.programs is not None:  # round a branch here, Triton 3.6's ptxas can take a main loop for divergent
            ptx.arrive_remotely(gl.where(is_held, remote_empty, 0), state.stage * BARRIER_BYTES)
        elif is_held:
            ptx.arrive(self.empty(state))


@gluon.jit
def cluster_pipeline_of(
    a: PanelBuffer, bs: gl.tuple, stage_bytes: gl.tensor, schedule: KernelSchedule
) -> ClusterPipeline:
    stages: gl.constexpr = schedule.stages
    barriers, address = ptx.allocate_barriers(2 * stages)
    warps: gl.constexpr = gl.num_warps() * schedule.bands
    programs = None if is_none(schedule.cluster) else 1 << log_size(schedule.cluster)
    for stage in gl.static_range(stages):
        mbarrier.init(barriers.index(stage), count=1)
        if programs is None:
            mbarrier.init(barriers.index(stages + stage), count=warps)
        else:
            ptx.initialize_barrier(address + (stages + stage) * BARRIER_BYTES, warps * programs)
    return ClusterPipeline(a, bs, barriers, address, stages, stage_bytes, programs)


@rearranging
def _with_field(fields: Any, name: Any, value: Any) -> Any:
    return replaced(fields, getattr(name, "value", name), value)


@gluon.jit
def located(buffer: PanelBuffer, pipeline: ClusterPipeline) -> PanelBuffer:
    """One of a new pipeline's buffers with its `addresses`, which a wgmma in inline PTX and multicast need."""
    return _with_field(buffer, "addresses", (ptx.address_of(buffer.blocks), pipeline.address))


@gluon.jit
def make_cluster_pipeline(
    a: Panel, stage_bytes: gl.tensor, b_panels: gl.tuple, schedule: KernelSchedule
) -> ClusterPipeline:
    a_buffer, b_buffers = make_buffer(a, schedule.stages), [make_buffer(panel, schedule.stages) for panel in b_panels]
    if not is_none(schedule.cluster):
        of_a, of_b = sharers_of_operands(schedule.cluster)
        a_buffer, b_buffers = _with_field(a_buffer, "sharers", of_a), [_with_field(b_buffers[0], "sharers", of_b)]
    pipeline = cluster_pipeline_of(a_buffer, b_buffers, stage_bytes, schedule)
    pipeline = _with_field(pipeline, "a", located(a_buffer, pipeline))
    return _with_field(pipeline, "bs", [located(buffer, pipeline) for buffer in b_buffers])
