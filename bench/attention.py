"""Times a training step of models whose attention is `eager`, converted and as they are.

    python -m bench.attention [MODEL ...]

Each has its default widths, two layers and a vocabulary of 4,096; gpt-oss has 8 experts. A step is both passes in bf16.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import triton_tiles as tt

VOCABULARY = 4096
MODELS: dict[str, dict[str, Any]] = {
    "gemma2": {"num_hidden_layers": 2},
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 8},
    "xglm": {"num_layers": 2, "attention_dropout": 0.1},
}
SHAPES = (2, 2048), (8, 500)
_ROUNDS, _STEPS = 3, 3


def make_model(name: str, device: str) -> nn.Module:
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, attn_implementation="eager", **tokens, **MODELS[name])
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def step(model: nn.Module, tokens: Tensor) -> None:
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    model.zero_grad()


def measure(model: nn.Module, tokens: Tensor) -> str:
    """The median round's time for a step, and the most memory that a step adds to the weights'."""
    step(model, tokens)
    torch.cuda.reset_peak_memory_stats()
    held, seconds = torch.cuda.memory_allocated(), []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_STEPS):
            step(model, tokens)
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / _STEPS)
    return f"{statistics.median(seconds) * 1e3:6.1f} ms {(torch.cuda.max_memory_allocated() - held) / 2**20:6,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.attention", description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    names = parser.parse_args().models or [*MODELS]
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    for name in names:
        eager = make_model(name, "cuda")
        ours = tt.nn.convert(copy.deepcopy(eager))
        for shape in SHAPES:
            tokens = torch.randint(3, VOCABULARY, shape, device="cuda")
            print(f"{name:8} {shape!s:10} eager {measure(eager, tokens)}   ours {measure(ours, tokens)}", flush=True)


if __name__ == "__main__":
    main()
