"""Converts every causal language model of transformers at a tiny size, and compares it with the model as it was.

    python -m bench.sweep [--count] [--reasons] [--jobs N] [FAMILY ...]

It needs no GPU. A family passes if its loss and gradients are the unconverted model's. Its share is of the forward
pass's arithmetic ATen calls, those of attention included, that `convert` takes away.
"""

import argparse
import contextlib
import copy
import functools
import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import triton_tiles as tt
from triton_tiles.nn.call_report import block_lines
from triton_tiles.runtime import execution

TOLERANCE = 1e-3  # of a gradient's norm, in fp32
ENOUGH = 0.75
_BATCH, _LENGTH = 2, 5
_MOST_PARAMETERS = 5_000_000
_NAMES_BY_SIZE = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state chunk_size "
    "mamba_chunk_size",
    16: "head_dim global_head_dim qk_head_dim v_head_dim kv_channels q_lora_rank kv_lora_rank linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input mamba_d_head mamba_head_dim",
    32: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size lru_width attention_hidden_size",
    64: "intermediate_size intermediate_size_mlp n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff "
    "dff d_inner mamba_d_ssm "
    "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"}  # not None
# Those that ATen does not tag as pointwise.
_ARITHMETIC = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "_grouped_mm"}
_ARITHMETIC |= {"mean", "sum", "var", "cumsum", "softmax", "layer_norm", "rms_norm", "softplus", "cat", "stack"}


def tiny_model(family: str) -> nn.Module:
    """In eval mode, with no parameter at its initial value, which would hide a norm's weight or a bias."""
    build = transformers.AutoModelForCausalLM.from_config
    config = _shrunk(transformers.AutoConfig.for_model(family))
    with torch.device("meta"):
        if build(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = build(config).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def _shrunk(config: Any) -> Any:
    options = config.to_dict()
    layers = options.get("num_hidden_layers")
    options.pop("per_layer_config", None)  # it is derived from these
    if "qk_rope_head_dim" in options:  # latent attention derives it
        options.pop("head_dim", None)
    for name, value in options.items():
        if isinstance(part := vars(config).get(name), transformers.PretrainedConfig):
            options[name] = _shrunk(part)
        elif name in _SIZES and (type(value) is int or (value is None and name in _NEEDED)):
            options[name] = _SIZES[name]
        elif type(value) is list and len(value) == layers:  # a layer of each of the first two kinds
            options[name] = [value[0], next((x for x in value if x != value[0]), value[0])]
    return type(config).from_dict(options)


def _logits(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False).logits


def loss_and_gradients(model: nn.Module, tokens: Tensor) -> list[Tensor]:
    torch.manual_seed(0)
    loss = nn.functional.cross_entropy(_logits(model, tokens).flatten(0, 1), tokens.flatten())
    trained = [x for x in model.parameters() if x.requires_grad]
    return [loss, *torch.autograd.grad(loss, trained, materialize_grads=True)]


def largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """In each tensor's norm. A gradient that is only rounding, as that of the keys' bias, is judged by the others."""
    floor = 0.01 * max(x.norm() for x in expected[1:])
    return torch.stack([(x - y).norm() / (y.norm() + floor) for x, y in zip(found, expected, strict=True)]).max().item()


def arithmetic_calls(model: nn.Module, tokens: Tensor) -> int:
    """No kernel of ours is launched, since the interpreter would make ATen calls of its own."""
    with mock.patch.object(execution, "interpret"):
        _logits(model, tokens)
        # A dispatch mode would keep blocks unfused.
        with torch.autograd.profiler.profile() as profile:
            _logits(model, tokens)
    return sum(_is_arithmetic(x.name) and not any(_aten_callers(x)) for x in profile.function_events)


def _aten_callers(event: Any) -> Iterator[bool]:
    while event := event.cpu_parent:
        yield event.name.startswith("aten::")


@functools.cache
def _is_arithmetic(event: str) -> bool:
    namespace, _, name = event.partition("::")
    if namespace != "aten" or (packet := getattr(torch.ops.aten, name.rstrip("_"), None)) is None:
        return False
    return name in _ARITHMETIC or any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads())


class Swept(NamedTuple):
    """One family's `lines` of output. It has no `share` if it does not run, as it was or converted."""

    lines: list[str]
    share: float | None = None
    fails: bool = False


def sweep_family(family: str, only_counts: bool, gives_reasons: bool) -> Swept:
    device = "cuda" if torch.cuda.is_available() and not only_counts else "cpu"
    tokens = torch.randint(3, _SIZES["vocab_size"], (_BATCH, _LENGTH), generator=torch.Generator().manual_seed(0))
    with _quietly():
        try:
            model = tiny_model(family)
            before = arithmetic_calls(model, tokens)
            expected = [] if only_counts else loss_and_gradients(model.to(device), tokens.to(device))
        except Exception as error:
            return Swept([f"{family:28} does not run at a tiny size: {_first_line(error)}"])
        try:
            tt.nn.convert(model)
            off = largest_error(loss_and_gradients(model, tokens.to(device)), expected) if expected else 0.0
            share = 1 - arithmetic_calls(model.cpu(), tokens) / before
        except Exception as error:
            return Swept([f"{family:28} FAILS once converted: {_first_line(error)}"], fails=True)
    agrees = off <= TOLERANCE
    verdict = "" if only_counts else f", and {'agrees' if agrees else 'DIFFERS'}: {off:.1e}"
    reasons = block_lines(model) if gives_reasons else []
    return Swept([f"{family:28} loses {share:4.0%} of {before:4} calls{verdict}", *reasons], share, not agrees)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__.partition("\n")[0])
    parser.add_argument("families", nargs="*", help="model types, such as llama; all by default")
    parser.add_argument("--count", action="store_true", help="only count the calls, which launches no kernel")
    parser.add_argument("--reasons", action="store_true", help="print what became of each family's blocks")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run the families in N processes")
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal language model of the type {', '.join(sorted(unknown))}")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {options.jobs}")
    families = options.families or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    sweep = functools.partial(sweep_family, only_counts=options.count, gives_reasons=options.reasons)
    shares, failed = [], []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        results = pool.map(sweep, families) if options.jobs > 1 else map(sweep, families)
        for family, (lines, share, fails) in zip(families, results, strict=True):
            print(*lines, sep="\n", flush=True)
            if share is not None:
                shares.append(share)
            if fails:
                failed.append(family)
    print(f"{sum(x >= ENOUGH for x in shares)} of {len(shares)} families lose {ENOUGH:.0%} of their calls or more.")
    if failed:
        print(f"These fail or differ: {', '.join(failed)}.")
    return bool(failed)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=False):  # it would use TF32
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:160]


if __name__ == "__main__":
    sys.exit(main())
