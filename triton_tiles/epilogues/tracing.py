"""Turns a torch function into a program, or says which operation on which line stands in the way."""

import os
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .blind_spots import watching
from .primitives import computed_in
from .program import EpilogueError, Output, Program
from .python_numbers import NeedsDouble, Number
from .recorder import Recorder
from .refusal import Refusal
from .serialization import MAX_RANK
from .spelling import MAX_OPERATIONS, Spelling
from .unknowns import Answers, whatever_the_answers

MAX_ARGUMENTS, MAX_RESULTS = 16, 8

_T = TypeVar("_T")


class Input(NamedTuple):
    """An accumulator or an argument, which the function sees as `dtype`."""

    dtype: torch.dtype
    spans: tuple[bool, ...]  # one for each of its own axes: False where it is broadcast
    given_as: torch.dtype | None = None  # a tensor's own type, before it is widened
    is_number: bool = False  # a Python number, and not a tensor


class _Call(NamedTuple):
    function: Callable[..., Any]
    accumulators: int
    nones: tuple[int, ...]  # the positions of the arguments that are None


def isolated(function: Callable[[], _T]) -> _T:
    """Run in a fresh thread. torch's modes are per thread: autocast, vmap or a compiler's tracing cannot leak in."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def trace(function: Callable[..., Any], accumulators: int, given: Sequence[Input | None]) -> Program:
    """`given` starts with the accumulators, which have the rank of the op's result. A None is passed on as it is."""
    name = getattr(function, "__name__", type(function).__name__)
    inputs = [x for x in given if x is not None]
    call = _Call(function, accumulators, tuple(position for position, x in enumerate(given) if x is None))
    if len(inputs) - accumulators > MAX_ARGUMENTS:
        raise EpilogueError(f"`{name}` gets {len(inputs) - accumulators} arguments; the limit is {MAX_ARGUMENTS}")
    if len(inputs[0].spans) > MAX_RANK:
        raise EpilogueError(f"`{name}` gets a result of {len(inputs[0].spans)} dimensions; the limit is {MAX_RANK}")
    try:
        return isolated(lambda: whatever_the_answers(lambda answers: _trace(call, inputs, answers)))
    except Refusal as refusal:
        raise EpilogueError(f"epilogue `{name}` {refusal}{_users_line(refusal, function)}") from None
    except Exception as error:
        counts = f"{accumulators} accumulator(s) and {len(given) - accumulators} argument(s)"
        raise EpilogueError(f"epilogue `{name}` failed on {counts}: {error}{_users_line(error, function)}") from error


def _trace(call: _Call, inputs: Sequence[Input], answers: Answers) -> Program:
    try:
        return _record(call, inputs, answers)
    except NeedsDouble:
        wide = [x._replace(dtype=torch.float64) if x.is_number and x.dtype.is_floating_point else x for x in inputs]
        return _record(call, wide, answers)


def _record(call: _Call, inputs: Sequence[Input], answers: Answers) -> Program:
    function, accumulators, nones = call
    shape = (2,) * len(inputs[0].spans)
    recorder = Recorder([given.dtype for given in inputs], len(shape))
    stand_ins = [
        recorder.bind(torch.ones([2 if spanned else 1 for spanned in spans], dtype=dtype), index)
        for index, (dtype, spans, *_) in enumerate(inputs)
    ]
    for argument in stand_ins[accumulators:]:
        recorder.protect(argument)
    pairs = list(zip(stand_ins, inputs, strict=True))
    arguments: list[Any] = [Number(x, inputs[0].dtype) if given.is_number else x for x, given in pairs]
    for position in nones:
        arguments.insert(position, None)
    widened = [(x, given.given_as) for x, given in pairs if given.given_as and not given.is_number]
    spelling = Spelling(recorder, answers, [(x, dtype) for x, dtype in widened if dtype != x.dtype])
    with watching(function, any(given.is_number for given in inputs)), recorder, spelling:
        returned = function(*arguments)

    results = returned if isinstance(returned, tuple | list) else (returned,)
    if not 1 <= len(results) <= MAX_RESULTS:
        raise Refusal(f"returns {len(results)} results; it may return 1 to {MAX_RESULTS}")
    outputs = []
    for position, result in enumerate(results):
        if not isinstance(result, Tensor):
            raise Refusal(f"returns a {result.__class__.__name__} as result {position}, which must be a tensor")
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
    frames = getattr(error, "stack", None) or traceback.extract_tb(error.__traceback__)
    entry = max(index for index, frame in enumerate(frames) if frame.filename == __file__)
    users = [frame for frame in frames[entry:] if not frame.filename.startswith(libraries)]
    if not users and (code := getattr(function, "__code__", None)):
        users = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
    return "".join(f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}' for frame in users[-1:])
