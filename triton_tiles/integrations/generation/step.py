"""One step of decoding at one batch size: the tensors that it reads and writes, and its graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...ops.common.replay import holding_constant, preparing_all_lengths
from ...runtime.execution import postponed
from ...runtime.precompile import compiling_together
from .argmax import Argmax
from .attention import StepCache, our_attention
from .capture import captured
from .host_check import HostCheck
from .obstacles import Obstacle

_REHEARSED_LENGTHS = (1, 5)  # one token is planned apart. The other stands for all, and is like no size in a model.


class DecodeStep:
    """`run()` takes `tokens` at `positions` to `logits` and their argmax, `best`. It moves on by one position."""

    logits: Tensor
    best: Tensor
    run: Callable[[], None]

    def __init__(self, model: Any, batch: int, cache_keyword: str, options: dict[str, Any]) -> None:
        """Check the model's `forward` and capture it. `options` are further arguments for that."""
        self._cache_keyword, self._options, self.device = cache_keyword, options, model.device
        self._argmax, self._constants = Argmax(model), set[int]()
        self._last_use = torch.cuda.Event() if self.device.type == "cuda" else None
        with _settings_of_a_step(model):
            self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=self.device)
            self.positions = torch.zeros_like(self.tokens)
            self._mask = torch.ones(batch, 1, dtype=torch.bool, device=self.device)  # the cache knows of padding
            self.cache = StepCache(model.config.get_text_config(decoder=True).num_hidden_layers, self.device)
            self._check(model)
        with compiling_together():
            _rehearse_prompt(model, batch, options)
            with _settings_of_a_step(model):
                self._forward(model)
        self.run = self._recorded(model)

    def _check(self, model: Any) -> None:
        """Under a mode nothing is fused. Those kernels are not needed again, so they are not compiled."""
        token = postponed.set([])
        self.cache.only_checks = True
        try:
            with HostCheck(self.device) as check:
                self._forward(model)
        finally:
            self.cache.only_checks = False
            postponed.reset(token)
        if not self.cache.dtypes or sorted(self.cache.dtypes) != list(range(len(self.cache.dtypes))):
            raise Obstacle("not all of its layers attend to the cache, as under gradient checkpointing")
        self._constants = {x.untyped_storage().data_ptr() for x in model.parameters()} - check.written

    def _recorded(self, model: Any) -> Callable[[], None]:
        def run() -> None:
            with _settings_of_a_step(model):
                self._forward(model)

        return captured(run, self.device)

    def _forward(self, model: Any) -> None:
        """Not through the model's own hooks, which can only be ours that wait for the first real call."""
        inputs: dict[str, Any] = {
            "input_ids": self.tokens,
            "position_ids": self.positions,
            "attention_mask": self._mask,
        }
        inputs |= {self._cache_keyword: self.cache, "use_cache": True, "return_dict": True}
        with self._argmax.in_head_of(model), holding_constant(self._constants):
            logits = model.forward(**inputs, **self._options).logits
        self.logits, self.best = logits[:, -1], self._argmax.of(logits)
        self.positions += 1
        self.cache.sequence[0].add_(1)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """For one call of `generate`, whose stream may not be that of the last."""
        if self._last_use is None:
            yield
            return
        stream = torch.cuda.current_stream(self.device)
        self._last_use.wait(stream)
        try:
            yield
        finally:
            self._last_use.record(stream)


def _rehearse_prompt(model: Any, batch: int, options: dict[str, Any]) -> None:
    """So that its kernels, for every length, compile beside the step's."""
    for length in _REHEARSED_LENGTHS:
        positions = torch.arange(length, device=model.device).repeat(batch, 1)
        with preparing_all_lengths():
            model.forward(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=True, **options)


@contextlib.contextmanager
def _settings_of_a_step(model: Any) -> Iterator[None]:
    """A graph outlives the caller's inference mode, and the casts of weights that autocast keeps."""
    torch.clear_autocast_cache()
    try:
        with torch.inference_mode(False), torch.no_grad(), our_attention(model):
            yield
    finally:
        torch.clear_autocast_cache()
