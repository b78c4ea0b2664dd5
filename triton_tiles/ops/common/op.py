"""What every op has in common: it computes accumulators from operands, and an epilogue program makes the results."""

import abc
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...epilogues.ir.program import Program
from ...epilogues.ir.serialization import parse, serialize
from ...plans.job import Job
from ...plans.strided import Strided
from ...runtime.device import INTERPRETER, Device, describe_device
from ...runtime.execution import Executable
from ...runtime.plan import Plan
from ...runtime.sizes import at_longest
from ...tuning import tuner
from . import checks, launch_cache, torch_private
from .arguments import cast_operand
from .described import Described, describe

# For each tensor, the type that its gradient is wanted in, if it is. Under autocast that is the type before the cast.
Needs: TypeAlias = Sequence[torch.dtype | None]

# Set inside a composite op. A stored model may have called it, past the checks of the public function.
unchecked = contextvars.ContextVar("unchecked", default=False)


class Call(NamedTuple):
    """One use of an op. The program's inputs are the accumulators and then `args`.

    `settings` are the op's spec, encoded. The op casts its operands to `operand_dtype`, which is autocast's, if any.
    """

    operands: Sequence[Tensor]
    args: Sequence[Tensor]
    program: Program
    settings: tuple[Any, ...] = ()
    operand_dtype: torch.dtype | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.operands, *self.args]

    @property
    def accumulators(self) -> int:
        return len(self.program.inputs) - len(self.args)

    def on(self, tensors: Sequence[Any]) -> "Call":
        """The same call on other tensors."""
        return self._replace(operands=tensors[: len(self.operands)], args=tensors[len(self.operands) :])

    def serialized(self) -> tuple[Any, ...]:
        """The arguments of the op's schema."""
        given = list(self.operands), list(self.args), serialize(self.program), list(self.settings)
        return given if self.operand_dtype is None else (*given, self.operand_dtype)

    @classmethod
    def parsed(
        cls,
        operands: Sequence[Tensor],
        args: Sequence[Tensor],
        program: str,
        settings: Sequence[int],
        operand_dtype: torch.dtype | None = None,
    ) -> "Call":
        return cls(operands, args, parse(program), tuple(settings), operand_dtype)


class PlannedOp(tuner.Tunable):
    """Plans, tunes and launches calls, below autograd."""

    def run(self, call: Call, out: Tensor | None = None) -> list[Tensor]:
        """Launch the call, unchecked, and below autograd. On descriptions, the launch joins their list."""
        executable, tensors = self.executable(call, out), call.tensors if out is None else [*call.tensors, out]
        if isinstance(first := tensors[0], Described):
            return first.launches.append(executable, tensors)
        return executable(tensors)

    def executable(self, call: Call, out: Tensor | None = None) -> Executable:
        """The call's plan, ready to run."""
        device, tensors = call.operands[0].device, call.tensors
        if tuner.open_blocks:
            tuner.tune(self, job_of(call, out), tensors, out)
        if isinstance(tensors[0], Described):  # its launch list is kept, and its sizes may be symbolic
            return self._planned(job_of(call, out), device)
        key, _ = launch_cache.signature((self, call.program, call.settings, len(call.operands)), (*tensors, out))
        key = key or (self, job_of(call, out), device)  # which takes longer to make
        return launch_cache.find(key) or launch_cache.keep(key, self._planned(job_of(call, out), device))

    def _planned(self, job: Job, device: torch.device) -> Executable:
        config = tuner.tuned_config(self, at_longest(job), device)
        plan = self.plan(job) if config is None else self.plan(job, config)
        return Executable(plan, device, lambda other, job: self.plan(job._replace(device=other)), job)


class UntunedOp(PlannedOp):
    """An op that is only a function from a job to its plan."""

    def __init__(self, name: str, plan: Callable[[Job], Plan]) -> None:
        self.name, self._plan = name, plan

    def plan(self, job: Job, config: Any = None) -> Plan:
        return self._plan(job)


class FusedOp(PlannedOp):
    """A subclass says how to plan the op and how to differentiate its accumulators. `register` does the rest."""

    # Set by `register`, as the name is.
    op: Any
    out_op: Any
    run_with_autograd: Callable[..., Sequence[Tensor]]

    is_multilinear = True  # an operand's gradient then needs only the other operands

    @abc.abstractmethod
    def check(self, call: Call) -> None:
        """Refuse operands, settings and a number of program inputs that no plan can be made for."""

    @abc.abstractmethod
    def shape(self, call: Call) -> tuple[int, ...]:
        """The accumulators' shape, which ends in (groups, width) for a program over groups of columns."""

    @abc.abstractmethod
    def operand_gradients(self, call: Call, gradients: Sequence[Tensor], needs: Needs) -> list[Tensor | None]:
        """The op's backward rule: from the accumulators' gradients, by differentiable operations."""

    @abc.abstractmethod
    def batched(self, call: Call, size: int, batched: Sequence[bool]) -> Call:
        """Make a valid call of one whose `batched` operands have gained vmap's leading axis."""

    def order(self, call: Call) -> Sequence[int] | None:
        """The axes of a full-size result from the outermost in memory to the innermost, if it is not contiguous."""
        return None

    def cast_operands(self, operands: Sequence[Tensor], settings: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """Make autocast's casts. An op may have them write the layout that its kernels want."""
        return [cast_operand(x, dtype) for x in operands]

    def cast(self, call: Call) -> Call:
        """The call with its operands in its `operand_dtype`."""
        if call.operand_dtype is None:
            return call
        operands = self.cast_operands(call.operands, call.settings, call.operand_dtype)
        return call._replace(operands=operands, operand_dtype=None)

    def recomputed_gradients(self, derivative: Call, needs: Needs) -> list[Tensor | None]:
        """The gradients of the operands and then of the arguments, by a derivative that needs the accumulators."""
        results = self(derivative)
        count = derivative.accumulators if any(needs) else 0
        return [*self.operand_gradients(derivative, results[:count], needs), *results[count:]]

    def __call__(self, call: Call) -> Sequence[Tensor]:
        """Run the call, with autograd. It goes through the dispatcher unless its tensors are plain eager ones."""
        tensors = call.tensors
        if isinstance(tensors[0], Described):
            return self.run(call)
        if unchecked.get() or not torch_private.can_skip_dispatcher(tensors):
            return self.op(*call.serialized())
        if needs_autograd(tensors):
            return self.run_with_autograd(self.cast(call), tensors, self.run)
        return self.run(self.cast(call))

    def into(self, call: Call, out: Tensor) -> None:
        """Run the call, and write its one result into `out`."""
        tensors = [*call.tensors, out]
        check_not_differentiated(tensors)
        if unchecked.get() or not torch_private.can_skip_dispatcher(tensors):
            self._check_out(call, out)
            self.out_op(*call.serialized(), out)
        else:
            self.run_into(call, out)

    def run_into(self, call: Call, out: Tensor) -> None:
        """As `run`, after the checks that need `out`'s memory."""
        self._check_out(call, out)
        checks.check_no_self_overlap(out)
        for tensor in call.tensors:
            if not out.is_meta and checks.overlaps(out, tensor) and not checks.is_same_view(out, tensor):
                raise ValueError(
                    f"out overlaps an input of shape {tuple(tensor.shape)} and strides {tensor.stride()} without "
                    "being the identical view"
                )
        torch.autograd.graph.increment_version(out)
        self.run(call._replace(operands=[self.spared(operand, out) for operand in call.operands]), out)

    def spared(self, operand: Tensor, out: Tensor) -> Tensor:
        """Other tiles still read an operand while one tile is written, so an operand that is `out` is cloned first."""
        return operand.clone() if checks.is_same_view(out, operand) else operand

    def _check_out(self, call: Call, out: Tensor) -> None:
        outputs = call.program.outputs
        if len(outputs) != 1 or outputs[0].reduction:
            raise ValueError("the op writes into out exactly one result, of full size")
        shape = call.program.result_shape(outputs[0], self.shape(call))
        checks.check_out(out, shape, outputs[0].dtype, call.operands[0].device)


def check_not_differentiated(tensors: Sequence[Tensor]) -> None:
    if needs_autograd(tensors):
        raise RuntimeError("out= is not differentiable, and an input or out requires grad; use torch.no_grad()")


def needs_autograd(tensors: Sequence[Tensor]) -> bool:
    recorded = torch_private.records_gradients() and any(x.requires_grad for x in tensors)
    return recorded or torch_private.has_tangent(tensors)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Keep the leading axis in front, and pad with axes of size 1 after it."""
    return tensor[(slice(None), *[None] * (rank - tensor.ndim))]


def job_of(call: Call, out: Tensor | None) -> Job:
    first, count = call.operands[0], len(call.operands)
    arguments = [
        Strided(slot, torch.float64 if x.dtype.is_floating_point else torch.int64, (), (), alignment=0)
        if checks.is_number(x)
        else describe(slot, x)
        for slot, x in enumerate(call.args, count)
    ]
    device = first.device  # only `explain` plans meta tensors
    return Job(
        planned_for(device),
        tuple(map(describe, range(count), call.operands)),
        tuple(arguments),
        call.program,
        call.settings,
        None if out is None else describe(count + len(arguments), out),
        first.dtype == torch.float32 and torch_private.tf32_is_allowed(),
    )


def planned_for(device: torch.device) -> Device:
    """The machine that plans for tensors on this device are made for."""
    return INTERPRETER if device.type == "meta" else describe_device(device, torch_private.sm_carve_out() or 0)
