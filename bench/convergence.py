"""`python -m bench.convergence`: train one model from scratch in fp8 and in bf16, and compare the held-out losses.

The text is the source of Python's standard library and of some packages. A second bf16 run, with another seed, shows
how much of a difference is chance.
"""

import argparse
import json
import sysconfig
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import triton_tiles as tt
from bench.results import RESULTS, describe_environment

RUNS = {"bf16": (None, 0), "fp8": ("fp8", 0), "bf16, another seed": (None, 1)}  # a precision and a seed
PACKAGES = ("torch", "sympy", "scipy", "numpy", "matplotlib", "networkx", "timm")
HELD_OUT_EVERY = 40  # files
RATE, WARM_UP_SHARE, DECAY = 5e-4, 0.1, 0.1


class Setup(NamedTuple):
    layers: int = 4
    width: int = 1536
    hidden: int = 4096
    head: int = 128
    vocabulary: int = 8192
    batch: int = 32
    length: int = 1024
    steps: int = 1500
    evaluations: int = 15
    held_out_batches: int = 8


class Curve(NamedTuple):
    steps: list[int]
    losses: list[float]  # held out, in the run's own precision
    unconverted_loss: float  # of the last weights, by torch alone under bf16 autocast
    step_ms: float  # with the optimizer, in the fastest stretch between two evaluations

    def seconds_to(self, loss: float) -> float:
        """Of training, until the curve first reaches a loss no lower than its last."""
        lowest = np.minimum.accumulate(self.losses)
        return float(np.interp(-loss, -lowest, self.steps)) * self.step_ms / 1e3


def source_files() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    own = [path for path in library.rglob("*.py") if "site-packages" not in path.relative_to(library).parts]
    folders = [Path(spec.origin).parent for spec in map(find_spec, PACKAGES) if spec and spec.origin]
    return sorted([*own, *(path for folder in folders for path in folder.rglob("*.py"))])


def tokenize(files: list[Path], vocabulary: int) -> tuple[Tensor, Tensor]:
    """The tokens to train on, and those of the held-out files, by byte pairs learnt from the former."""
    from tokenizers import ByteLevelBPETokenizer

    texts = [path.read_text(encoding="utf-8", errors="replace") for path in files]
    trained = [text for index, text in enumerate(texts) if index % HELD_OUT_EVERY]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(trained[::10], vocab_size=vocabulary, show_progress=False)
    first, second = (
        torch.from_numpy(np.concatenate([np.array(each.ids, np.int64) for each in tokenizer.encode_batch(part)]))
        for part in (trained, texts[::HELD_OUT_EVERY])
    )
    return first, second


def new_model(setup: Setup, precision: str | None, device: str) -> Any:
    """A Qwen3 with fp32 weights, to run under autocast."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    heads = setup.width // setup.head
    config = Qwen3Config(
        vocab_size=setup.vocabulary,
        hidden_size=setup.width,
        intermediate_size=setup.hidden,
        num_hidden_layers=setup.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=setup.head,
        use_cache=False,
    )
    with torch.device(device):
        return tt.nn.convert(Qwen3ForCausalLM(config), fuse_loss=True, precision=precision, report=bool(precision))


def batches_of(tokens: Tensor, setup: Setup, count: int) -> Tensor:
    """Windows that do not overlap, shuffled. None comes again until all have come."""
    windows = tokens[: len(tokens) // setup.length * setup.length].view(-1, setup.length)
    wanted = count * setup.batch
    order = torch.cat([torch.randperm(len(windows)) for _ in range(-(-wanted // len(windows)))])
    return windows[order[:wanted]].view(count, setup.batch, setup.length)


def train(model: Any, batches: Tensor, held_out: Tensor, evaluations: int) -> Curve:
    def loss_of(tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(tokens, labels=tokens).loss

    @torch.no_grad()
    def held_out_loss() -> float:
        return torch.stack([loss_of(tokens) for tokens in held_out]).mean().item()

    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1], "weight_decay": DECAY},
        {"params": [x for x in model.parameters() if x.ndim < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95), fused=True)
    total, rising = len(batches), max(WARM_UP_SHARE * len(batches), 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda x: min((x + 1) / rising, 1) * (1 - x / total))
    steps, losses, times = [0], [], []
    for part in batches.tensor_split(evaluations):
        start = time.perf_counter()
        for tokens in part:
            loss_of(tokens).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        norm.item()  # waits for the GPU
        times.append(1e3 * (time.perf_counter() - start) / len(part))
        losses.append(held_out_loss())
        steps.append(steps[-1] + len(part))
    tt.nn.revert(model)
    return Curve(steps[1:], losses, held_out_loss(), min(times))


def compare(files: list[Path], setup: Setup, device: str) -> Iterator[dict[str, Any]]:
    """The result so far, after each run. Runs with one seed start from the same weights, and see the same batches."""
    tokens, held_out_tokens = tokenize(files, setup.vocabulary)
    torch.manual_seed(0)
    held_out, curves = batches_of(held_out_tokens, setup, setup.held_out_batches).to(device), {}
    for name, (precision, seed) in RUNS.items():
        torch.manual_seed(seed)
        model, batches = new_model(setup, precision, device), batches_of(tokens, setup, setup.steps).to(device)
        curves[name] = train(model, batches, held_out, setup.evaluations)
        yield {
            "setup": setup._asdict() | {"parameters": model.num_parameters(), "tokens": len(tokens)},
            "figures": {name: figures_of(curve, curves["bf16"]) for name, curve in curves.items()},
            "curves": {name: curve._asdict() for name, curve in curves.items()},
        }


def figures_of(curve: Curve, bf16: Curve) -> dict[str, float]:
    reached = max(curve.losses[-1], bf16.losses[-1])
    return {
        "loss / bf16's": curve.losses[-1] / bf16.losses[-1],
        "unconverted loss / bf16's": curve.unconverted_loss / bf16.unconverted_loss,
        "gain a step": bf16.step_ms / curve.step_ms,
        "gain at equal loss": bf16.seconds_to(reached) / curve.seconds_to(reached),
    }


def plot(curves: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    whole, against = figure.subplots(1, 2)
    for name, curve in curves.items():
        whole.plot(curve["steps"], curve["losses"], label=name)
        against.plot(curve["steps"], 100 * (np.divide(curve["losses"], curves["bf16"]["losses"]) - 1))
    whole.set(xlabel="step", ylabel="held-out loss")
    against.set(xlabel="step", ylabel="above bf16, %")
    whole.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.convergence", description=__doc__)
    parser.add_argument("--output", type=Path, default=RESULTS, metavar="DIR", help="default: bench/results")
    parser.add_argument("--commit", help="the commit to record (default: ask git)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("training needs a CUDA GPU, and torch finds none")
    options.output.mkdir(parents=True, exist_ok=True)
    environment, partial = describe_environment(options.commit), options.output / "convergence.partial.json"
    for result in compare(source_files(), Setup(), "cuda"):
        partial.write_text(json.dumps({"environment": environment, **result}, indent=1), encoding="utf-8")
        print(*list(result["figures"].items())[-1], flush=True)
    partial.replace(options.output / "convergence.json")
    plot(result["curves"], options.output / "convergence.png")


if __name__ == "__main__":
    main()
