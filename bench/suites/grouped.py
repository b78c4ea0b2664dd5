"""The experts of four open models, unevenly routed: each product of the three passes, and the whole layer."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_tiles as tt
from bench.accuracy import PEER_LIMIT
from bench.inductor import Compiled
from bench.operands import normal, weight
from bench.race import Race, Yardstick
from bench.suite import Suite
from bench.timing import SAMPLE_US, Inputs

TOKENS = (16, 512, 16384)
SHORT_SAMPLE_US = 20_000  # for few tokens, where the card stays under its power limit
BIAS_ERROR = 0.3  # the peer sums thousands of rows in bf16 for a bias's gradient
POPULARITY = 0.7  # the standard deviation of an expert's mean logit, beside noise of about 1.3 for each token


class Model(NamedTuple):
    name: str
    kind: str  # of transformers
    experts: int
    top_k: int
    width: int
    hidden: int


MODELS = [
    Model("Qwen3-30B-A3B", "qwen3_moe", 128, 8, 2048, 768),
    Model("OLMoE", "olmoe", 64, 8, 2048, 1024),
    Model("gpt-oss-20b", "gpt_oss", 32, 4, 2880, 2880),
    Model("Mixtral", "mixtral", 8, 2, 4096, 14336),
]


@cache
def routing(model: Model, tokens: int) -> Tensor:
    """Each token's experts, alike in every call."""
    generator = torch.Generator().manual_seed(0)
    popularity = (POPULARITY * torch.randn(model.experts, generator=generator)).exp()
    return torch.multinomial(popularity.expand(tokens, -1), model.top_k, generator=generator)


def looped(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    sizes = offs.diff(prepend=offs.new_zeros(1)).tolist()
    if b.ndim == 3:
        return torch.cat([rows @ matrix for rows, matrix in zip(a.split(sizes), b, strict=True)])
    return torch.stack([left @ right for left, right in zip(a.split(sizes, 1), b.split(sizes), strict=True)])


def product_race(model: Model, tokens: int, projection: str, name: str) -> Race:
    n, k = (2 * model.hidden, model.width) if projection == "up" else (model.width, model.hidden)
    rows = tokens * model.top_k

    def inputs(device: str) -> Inputs:
        sizes = routing(model, tokens).flatten().bincount(minlength=model.experts)
        offs = sizes.cumsum(0).to(device, torch.int32)
        if name == "wgrad":
            return normal(device, rows, n).mT, normal(device, rows, k), offs
        matrices = weight(device, model.experts, n, k)
        return (
            (normal(device, rows, k), matrices.mT, offs)
            if name == "forward"
            else (normal(device, rows, n), matrices, offs)
        )

    def memory_alone(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        if name == "wgrad":
            return a.new_zeros(model.experts, n, k)
        return b[: len(routing(model, tokens).unique())].sum()

    return Race(
        f"{model.name} {projection} {tokens}",
        inputs=inputs,
        ours=lambda a, b, offs: tt.grouped_mm(a, b, offs=offs),
        reference=looped,
        peers={"torch": lambda a, b, offs: F.grouped_mm(a, b, offs=offs)},
        beside={"memory alone": Yardstick(memory_alone)},
        flops=2 * rows * n * k,
        sample_us=SAMPLE_US if tokens == TOKENS[-1] else SHORT_SAMPLE_US,
    )


def transformers_layer(model: Model, implementation: str) -> Callable[..., Tensor]:
    """The model's own experts as a function of x, the routing and the parameters. It is built at its first call."""
    built: list[Any] = []

    def build() -> None:
        from transformers import AutoConfig, AutoModel

        sizes = {"hidden_size": model.width, "intermediate_size": model.hidden, "moe_intermediate_size": model.hidden}
        config = AutoConfig.for_model(model.kind, num_hidden_layers=1, **sizes)
        config.num_experts = config.num_local_experts = model.experts
        with torch.device("meta"):
            built.append(AutoModel.from_config(config, experts_implementation=implementation).layers[0].mlp.experts)

    def layer(x: Tensor, index: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
        named = dict(
            zip(("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"), parameters, strict=False)
        )
        return torch.func.functional_call(built[0], named, (x, index, weights))

    run = Compiled(layer, mode="default") if implementation == "grouped_mm" else layer

    def call(*inputs: Tensor) -> Tensor:
        if not built:
            build()
        return run(*inputs)

    return call


def layer_race(model: Model, tokens: int) -> Race:
    experts, top_k, width, hidden = model[2:]

    def inputs(device: str) -> Inputs:
        parameters = [weight(device, experts, 2 * hidden, width), weight(device, experts, width, hidden)]
        if model.kind == "gpt_oss":
            biases = [0.1 * normal(device, *x.shape[:2]) for x in parameters]
            parameters = [*(x.mT.contiguous() for x in parameters), *biases]
        chosen = routing(model, tokens).to(device), normal(device, tokens, top_k).softmax(-1)
        return normal(device, tokens, width), *chosen, *parameters, normal(device, tokens, width)

    eager = transformers_layer(model, "eager")
    return Race(
        f"{model.name} {tokens}",
        inputs=inputs,
        ours=transformers_layer(model, "triton_tiles"),
        reference=eager,
        peers={"torch.compile": transformers_layer(model, "grouped_mm")},
        output_gradients=1,
        peer_error=BIAS_ERROR if model.kind == "gpt_oss" else PEER_LIMIT,
        flops=18 * tokens * top_k * width * hidden,
        sample_us=SAMPLE_US if tokens == TOKENS[-1] else SHORT_SAMPLE_US,
    )


_PASSES = {
    "forward": "`x @ W[g].T`",
    "dgrad": "The input's gradient, `dy @ W[g]`,",
    "wgrad": "The weights' gradient, `dy.T @ x` for each group,",
}
SUITES = [
    *(
        Suite(
            f"grouped-{name}",
            f"{product} in bf16, for the up and down projections of four models' experts, at 16, 512 and 16,384 "
            "unevenly routed tokens. The peer is `F.grouped_mm`. Memory alone is "
            + ("torch's fill of the result." if name == "wgrad" else "torch's sum over as many weights as are used."),
            [
                product_race(model, tokens, side, name)
                for model in MODELS
                for side in ("up", "down")
                for tokens in TOKENS
            ],
        )
        for name, product in _PASSES.items()
    ),
    Suite(
        "experts",
        "Four models' experts in transformers, forward and backward in bf16, with the sort and the combination. The "
        'peer is `experts_implementation="grouped_mm"` under torch.compile.',
        [layer_race(model, tokens) for model in MODELS for tokens in TOKENS[1:]],
        resident=True,
    ),
]
