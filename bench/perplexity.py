"""`python -m bench.perplexity`: what each quantised format costs a pretrained language model.

The text is Python's own reference manual. With no GPU, torch multiplies the dequantised weights, which is the same
function and takes minutes where the interpreter would take hours.
"""

import argparse
import copy
import math
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import triton_tiles as tt

MODEL = "openai-community/gpt2"
WINDOWS, TOKENS = 16, 512


def quantized(model: Any, format: str) -> Any:
    converted = tt.nn.convert(copy.deepcopy(model), quantize=format)
    if model.device.type == "cuda":
        return converted
    plain = copy.deepcopy(model)
    for source, target in zip(converted.modules(), plain.modules(), strict=True):
        if isinstance(weight := getattr(source, "weight", None), tt.Quantized):
            target.weight = nn.Parameter(weight.dequantize().contiguous())
    return plain


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows.split(1)) / len(windows))


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    name, device = parser.parse_args().model, "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    windows = torch.tensor(tokens[: WINDOWS * TOKENS], device=device).view(WINDOWS, TOKENS)
    print(f"as it is: {perplexity(model.to(device), windows):.2f}", flush=True)
    for format in ("fp8", "int4", "mxfp4"):
        print(f"{format}: {perplexity(quantized(model, format), windows):.2f}", flush=True)


if __name__ == "__main__":
    main()
