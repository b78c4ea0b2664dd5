"""Plans the launch of a user's own kernel, which ends in the store stage."""

import math
from typing import Any, NamedTuple

from ..runtime.plan import Plan, Pointer, map_leaves
from .builder import PlanBuilder
from .job import Job
from .product.problem import second_kernel
from .store import make_store, plan_empty, store_stage
from .strided import ceil_div

STAGE, TILE = "stage", "tile"  # the kernel's parameters that the plan fills in


class UserKernel(NamedTuple):
    """A kernel and its `arguments` by name, as a launch takes them. Their pointers do not yet know their alignment."""

    kernel: Any
    arguments: tuple[tuple[str, Any], ...]
    shape: tuple[int, ...]
    tile: tuple[int, int]
    programs: int | None
    options: tuple[tuple[str, Any], ...]


def plan_user_kernel(job: Job) -> Plan:
    """The job's one setting is the `UserKernel`."""

    def placed(leaf: Any) -> Any:
        return job.operands[leaf.slot].pointer() if isinstance(leaf, Pointer) else leaf

    builder, (user,) = PlanBuilder(job.device, job.slots), job.settings
    (*batch, m, n), store = user.shape, make_store(builder, job.program, user.shape, job.arguments)
    if 0 in user.shape:
        plan_empty(builder, store)
        return builder.finish()
    holds_groups = not store.is_padded and store.group <= user.tile[1]
    why = None if holds_groups else f"the tile does not hold groups of {store.filled} columns"
    if store.has_blocks:  # the kernel may place its tiles anywhere
        why = "it reduces blocks of rows"
    programs = user.programs or math.prod(batch) * ceil_div(m, user.tile[0]) * ceil_div(n, user.tile[1])
    with second_kernel(builder, store, None, why) as store, store_stage(builder, store, user.tile) as stage:
        given = {name: map_leaves(placed, value) for name, value in user.arguments} | {STAGE: stage, TILE: user.tile}
        arguments, options = [given[name] for name in user.kernel.arg_names], dict(user.options) | store.options
        builder.launch(user.kernel, programs, arguments, "it was given to launch", **options)
    return builder.finish()
