"""Greedy decoding's argmax: in the head's epilogue where the model returns the head's result, and else after it."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...epilogues.decorator import epilogue
from ...nn.called import note_call
from ...nn.layers import Linear
from ...ops.common.arguments import autocast
from ...ops.copy.api import copy
from ...ops.product.api import linear


@epilogue
def _argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@functools.lru_cache(8)
def _with_argmax(dtype: torch.dtype) -> Any:
    @epilogue
    def logits_and_argmax(sums: Tensor) -> tuple[Tensor, Tensor]:
        logits = sums.to(dtype)  # first, so that ties are those of the logits that are returned
        return logits, logits.argmax(-1)

    return logits_and_argmax


class _Found(NamedTuple):
    logits: Tensor
    version: int
    best: Tensor


class Argmax:
    """For one step. After a run in which the model has scaled, capped or cast the logits, the head is left alone."""

    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings()
        self._in_head = type(head) is Linear and not (head._is_patched() or head._is_in_fp8)
        self._found: _Found | None = None

    @contextlib.contextmanager
    def in_head_of(self, model: Any) -> Iterator[None]:
        """Other threads' calls of the head go on as before."""
        if not self._in_head:
            yield
            return
        head, thread = model.get_output_embeddings(), threading.get_ident()

        def forward(input: Tensor) -> Tensor:
            if threading.get_ident() != thread:
                return Linear.forward(head, input)
            note_call(head)
            x = autocast(input)
            logits, best = linear(x, head.weight, head.bias, epilogue=_with_argmax(x.dtype))
            self._found = _Found(logits, logits._version, best)
            return logits

        vars(head)["forward"] = forward
        try:
            yield
        finally:
            del vars(head)["forward"]

    def of(self, logits: Tensor) -> Tensor:
        """For the last position of the model's (batch, positions, vocabulary) logits."""
        found, self._found = self._found, None
        if found and found.logits is logits and found.version == logits._version:
            return found.best[:, -1]
        self._in_head = False
        return copy(logits[:, -1], epilogue=_argmax)  # torch's takes one SM for a row, and 40 µs
