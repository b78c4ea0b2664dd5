"""Runs a function that a tape holds whole, and checks that it gives what the rest of the tape was traced for."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from .graph import Primes, mapped
from .guards import is_plain_tensor

check_after_step: ContextVar[Callable[[], None]] = ContextVar("check_after_step")  # before later calls have effects


class UnexpectedResult(Exception):
    """A step's function has not given what its probe did."""


class Like(NamedTuple):
    """A tensor. A result may be a view of the call's tensor number `view_of`."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    view_of: int | None = None


def expected_of(returns: Any, symbols: Primes) -> Any:
    """For `run_function`, with sizes that the generated code will evaluate."""
    if type(returns) is not Like:
        return mapped(lambda x: expected_of(x, symbols) if type(x) is Like else x, returns)
    monomials = map(symbols.monomial, returns.shape)
    return {"shape": tuple(x if x.symbols else x.factor for x in monomials), "type": (returns.dtype, returns.device)}


def run_function(function: Callable[..., Any], expected: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # as when it views a tensor that fusing has given other strides
        raise UnexpectedResult from error
    check_after_step.get()()
    if not _is_as_expected(result, expected):
        raise UnexpectedResult
    return result


def _is_as_expected(x: Any, expected: Any) -> bool:
    if type(expected) is dict:
        return is_plain_tensor(x) and x.shape == expected["shape"] and (x.dtype, x.device) == expected["type"]
    if type(expected) in (tuple, list):
        return type(x) is type(expected) and len(x) == len(expected) and all(map(_is_as_expected, x, expected))
    return x is None if expected is None else is_plain_tensor(x)
