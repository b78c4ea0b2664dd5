"""The cases of the generation suite, and their models."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from bench.steps import networks
from bench.steps.cases import COMPILED, EAGER
from bench.suite import OURS

BF16, INT4 = "bf16", "int4"

_whole = partial(networks.decoder, whole=True, max_position_embeddings=8192)
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8}
MODELS = {
    "Llama-3.2-1B": partial(_whole, "llama", 16, 128256, (2048, 8192, 32, 8, 64), tied=True),
    "Llama-3-8B": partial(_whole, "llama", 32, 128256, (4096, 14336, 32, 8, 128)),
    "OLMoE-1B-7B": partial(_whole, "olmoe", 16, 50304, (2048, 1024, 16, 16, 128), **_EXPERTS),
}
_POOL_BYTES = 1088 << 20  # a little more than the largest weight
_SPACING_BYTES = 64 << 10


@dataclass(frozen=True)
class GenerationCase:
    model: str
    format: str
    batch: int
    prompt: int
    new_tokens: int = 128
    peers: tuple[str, ...] = (EAGER, COMPILED)

    @property
    def name(self) -> str:
        return f"{self.model}, {self.batch} x {self.prompt} tokens, {self.format}"

    @property
    def group(self) -> str:
        return "batch 1, short prompt" if (self.batch, self.prompt) == (1, 200) else "the others"

    def contender_names(self) -> Collection[str]:
        return [OURS, *self.peers]

    def against(self, names: Collection[str]) -> "GenerationCase":
        return replace(self, peers=tuple(name for name in self.peers if name in names))

    def generate(self, model: Any, **options: Any) -> Any:
        """The end of a sequence is looked for, as in real use, and never comes."""
        vocabulary, generator = model.config.vocab_size, torch.Generator(model.device).manual_seed(0)
        tokens = torch.randint(vocabulary, (self.batch, self.prompt), device=model.device, generator=generator)
        defaults = {"max_new_tokens": self.new_tokens, "eos_token_id": vocabulary, "pad_token_id": 0}
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **defaults | options)

    def bytes_of_a_step(self, model: Any) -> float:
        """The weights that it reads, with as many experts as an even choice would, and the cache at its mean length."""
        config = model.config
        unused = (1 - getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)) ** self.batch
        tensors: dict[str, Tensor] = {name: x for name, x in model.state_dict().items() if "embed_tokens" not in name}
        weights = sum(x.nbytes * (1 - unused if ".experts." in name else 1) for name, x in tensors.items())
        token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
        return weights + token * self.batch * (self.prompt + self.new_tokens / 2)


def _move_into(x: Tensor, pool: Tensor, start: int = 0) -> None:
    """It gets a storage of its own there, so a compiler sees no overlap. Its values are lost."""
    storage = pool.untyped_storage()[start : start + x.nbytes]
    assert storage.nbytes() == x.nbytes, "the pool is too small"
    x.data = x.new_empty(0).set_(storage, 0, x.shape, x.stride())


@contextlib.contextmanager
def overlapping_static_cache() -> Iterator[None]:
    """For a call whose results do not matter: all layers' keys and values lie in the first layer's keys."""
    from transformers.cache_utils import StaticLayer

    initialize, pools = StaticLayer.lazy_initialization, list[Tensor]()

    def initialize_overlapping(layer: Any, *arguments: Any) -> None:
        initialize(layer, *arguments)
        if not pools:
            pools.append(layer.keys.detach())
        for x in (layer.keys, layer.values):
            _move_into(x, pools[0])

    with mock.patch.object(StaticLayer, "lazy_initialization", initialize_overlapping):
        yield


class OverlappingWeights:
    """Builds a model whose random weights overlap in one pool, so that two dozen processes can warm up on one card."""

    def __init__(self, name: str, device: str, tiny: bool) -> None:
        self._pool = torch.empty((_POOL_BYTES >> 8 if tiny else _POOL_BYTES) // 2, dtype=torch.bfloat16, device=device)
        with torch.device(device), self._placing():
            self.model: Any = MODELS[name](tiny).model.eval()
        self._pool.normal_(std=0.02, generator=torch.Generator(device).manual_seed(0))

    @contextlib.contextmanager
    def _placing(self) -> Iterator[None]:
        starts = itertools.count(step=_SPACING_BYTES)

        def place(module: nn.Module, name: str, weight: nn.Parameter) -> None:
            if weight.ndim > 1:
                _move_into(weight, self._pool, next(starts))

        with register_module_parameter_registration_hook(place):
            yield

    def separate(self) -> None:
        """Give each weight its own memory, as any timing needs."""
        start = self._pool.data_ptr()
        for weight in self.model.parameters():
            if start <= weight.data_ptr() < start + self._pool.nbytes:
                weight.data = weight.data.clone()
