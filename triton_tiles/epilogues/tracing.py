"""Turns a torch function into a program, or says which operation on which line stands in the way."""

import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .primitives import computed_in
from .program import EpilogueError, Output, Program
from .recorder import Recorder, Refusal
from .serialization import MAX_RANK

MAX_ARGUMENTS, MAX_RESULTS, MAX_OPERATIONS = 16, 8, 512

_T = TypeVar("_T")
_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "nbytes", "__iter__"}
_VALUES = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy", "__array__", "is_nonzero"}
_RESHAPES = {"view", "reshape", "expand", "broadcast_to", "unflatten"}
_CASTS = {"float", "double", "half", "bfloat16", "type", "type_as"}


class Input(NamedTuple):
    """An accumulator or an argument, which the function sees as `dtype`."""

    dtype: torch.dtype
    spans: tuple[bool, ...]  # one for each of its own axes: False where it is broadcast
    given_as: torch.dtype | None = None  # a tensor's own type, before it is widened
    is_number: bool = False  # a Python number, and not a tensor


def isolated(function: Callable[[], _T]) -> _T:
    """Run in a fresh thread. torch's modes are per thread: autocast, vmap or a compiler's tracing cannot leak in."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _flattened(arguments: Iterable[Any]) -> list[Any]:
    return [item for value in arguments for item in (value if isinstance(value, tuple | list) else [value])]


def _check_spelling(name: str, arguments: list[Any]) -> None:
    """Refuse what would hold only for a stand-in: on its two columns, `[:, :64]` does nothing."""
    if name in _SIZES:
        raise Refusal("one program serves every shape; pass a size in `args`")
    if name in _RESHAPES and any(isinstance(size, int) and size > 1 for size in arguments):
        raise Refusal("one program serves every shape; shape an argument outside")
    if name == "squeeze":
        raise Refusal("one program serves every shape, whichever axes have size 1; squeeze outside")
    if any(isinstance(index, slice) and index != slice(None) for index in arguments):
        raise Refusal("a slice is not elementwise; pass a pair of weights, or slice an argument outside")
    if name in ("is_cuda", "is_cpu"):
        raise Refusal("one program serves every device")
    if name in _VALUES:
        raise Refusal("it branches on a value or reads one; use torch.where")
    if not torch.is_grad_enabled():
        raise Refusal("it runs under no_grad or in an autograd.Function, whose gradient is lost; use detach")


class Spelling(TorchFunctionMode):
    """Sees operations as the user wrote them, for what never reaches ATen or looks different there."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.explicitly_cast: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        try:
            return self._call(name, func, args, kwargs or {})
        except Refusal as refusal:
            raise Refusal(f"cannot use `{name}`: {refusal}") from None

    def _call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        _check_spelling(name, _flattened([*args, *kwargs.values()]))
        result = func(*args, **kwargs)
        if recorder.unclaimed_marks:
            raise Refusal("it needs a constant where it was given a run-time value")
        if len(recorder.builder.nodes) > 16 * MAX_OPERATIONS:  # an endless loop ends here
            raise Refusal(f"the epilogue has more than {MAX_OPERATIONS} operations")
        if name in ("detach", "data") and result.is_floating_point():
            builder = recorder.builder
            wide = builder.cast(recorder.value_of(recorder.protect(result)), computed_in(result.dtype))
            stopped = builder.cast(builder.emit("detach", computed_in(result.dtype), wide), result.dtype)
            return recorder.protect(recorder.bind(result.clone(), stopped))
        names_type = any(isinstance(value, torch.dtype | Tensor) for value in (*args[1:], *kwargs.values()))
        if isinstance(result, Tensor) and (name in _CASTS or (name == "to" and names_type)):
            result = torch.ops.aten.alias(result)  # a cast to the same type returns its operand, and still counts
            self.explicitly_cast.append(result)
        return result


def trace(function: Callable[..., Any], accumulators: int, inputs: Sequence[Input]) -> Program:
    """`inputs` start with the accumulators, which have the rank of the op's result."""
    name = getattr(function, "__name__", type(function).__name__)
    if len(inputs) - accumulators > MAX_ARGUMENTS:
        raise EpilogueError(f"`{name}` gets {len(inputs) - accumulators} arguments; the limit is {MAX_ARGUMENTS}")
    if len(inputs[0].spans) > MAX_RANK:
        raise EpilogueError(f"`{name}` gets a result of {len(inputs[0].spans)} dimensions; the limit is {MAX_RANK}")
    try:
        return isolated(lambda: _trace(function, accumulators, inputs))
    except Refusal as refusal:
        raise EpilogueError(f"epilogue `{name}` {refusal}{_users_line(refusal, function)}") from None
    except Exception as error:
        given = f"{accumulators} accumulator(s) and {len(inputs) - accumulators} argument(s)"
        raise EpilogueError(f"epilogue `{name}` failed on {given}: {error}{_users_line(error, function)}") from error


def _trace(function: Callable[..., Any], accumulators: int, inputs: Sequence[Input]) -> Program:
    shape = (2,) * len(inputs[0].spans)
    recorder = Recorder([given.dtype for given in inputs], len(shape))
    stand_ins = [
        recorder.bind(torch.ones([2 if spanned else 1 for spanned in spans], dtype=dtype), index)
        for index, (dtype, spans, *_) in enumerate(inputs)
    ]
    for argument in stand_ins[accumulators:]:
        recorder.protect(argument)
    with recorder, Spelling(recorder) as spelling:
        returned = function(*stand_ins)

    results = returned if isinstance(returned, tuple | list) else (returned,)
    if not 1 <= len(results) <= MAX_RESULTS:
        raise Refusal(f"returns {len(results)} results; it may return 1 to {MAX_RESULTS}")
    outputs = []
    for position, result in enumerate(results):
        if not isinstance(result, Tensor):
            raise Refusal(f"returns a {type(result).__name__} as result {position}, which must be a tensor")
        try:
            meaning = recorder.meaning_of(result)
        except Refusal as refusal:
            raise Refusal(f"cannot return result {position}: {refusal}") from None
        explicit = any(result is cast for cast in spelling.explicitly_cast) or not result.is_floating_point()
        if isinstance(meaning, Output):
            outputs.append(meaning if explicit else meaning._replace(dtype=computed_in(result.dtype)))
        elif result.shape == shape:
            outputs.append(Output(meaning, result.dtype if explicit else None))
        else:
            raise Refusal(f"returns as result {position} a value smaller than the op's result; compute it outside")
    program = recorder.builder.finish(outputs)
    if len(program.nodes) > MAX_OPERATIONS:
        raise Refusal(f"has {len(program.nodes)} operations; the limit is {MAX_OPERATIONS}")
    return program


def _users_line(error: Exception, function: Callable[..., Any]) -> str:
    """The innermost frame below the tracer that is neither torch's nor ours, or else the function's first line."""
    libraries = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
    frames = traceback.extract_tb(error.__traceback__)
    entry = max(index for index, frame in enumerate(frames) if frame.name == "_trace" and frame.filename == __file__)
    users = [frame for frame in frames[entry:] if not frame.filename.startswith(libraries)]
    if not users and (code := getattr(function, "__code__", None)):
        users = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
    return "".join(f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}' for frame in users[-1:])
