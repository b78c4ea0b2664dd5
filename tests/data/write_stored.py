"""Writes what a user may have stored with a release: `PYTHONPATH=RELEASE python write_stored.py FOLDER`.

Files that exist are kept. The tuning entry needs a GPU. The program calls the lower ops as release 9cffb4d spells them.
"""

import os
import sys
from pathlib import Path
from zlib import crc32

import timm.layers
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, LlamaConfig
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.llama.modeling_llama import LlamaMLP

import triton_tiles as tt
import triton_tiles.ops

SAME_PADDING = [3, 3, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0]


@tt.epilogue
def block(acc, residual, scale):
    y = F.gelu(acc) * scale + residual
    return y, (y * y).sum(-1), y.logsumexp(0), y > 0


class EveryOp(nn.Module):
    def forward(self, x, w, images, filters):
        body = "input float32; result float32 0"
        ops, identity = torch.ops.triton_tiles, f"epilogue v1 {crc32(body.encode()):08x}; {body}"
        packed = tt.pack(w, tt.layouts.RowMajorInterleaved(4))
        results = [
            *tt.linear(x, w, w[0], epilogue=block, args=(x, 0.5)),
            tt.linear(x, (w, w.t()), epilogue=tt.epilogues.swiglu),
            tt.matmul(x, w, scale_a=2.0, scale_b=w[1], fast_accum=True),
            tt.matmul(x, packed),
            tt.matmul(x, w, out=torch.empty_like(x)),
            tt.addmm(x, x, w, beta=0.5, alpha=2),
            tt.addmm(x, x, w, out=torch.empty_like(x)),
            tt.copy(images, epilogue=tt.epilogues.silu, memory_format=torch.channels_last),
            tt.copy(x, out=torch.empty_like(x)),
            tt.depthwise_conv2d(images, filters, w[0, :2], stride=2, padding=1, epilogue=tt.epilogues.relu),
            tt.depthwise_conv1d(images[:, :, 0], filters[:, :, 0], padding=(2, 0)),
            *ops.gemm_backward([x, w], [], identity, [1, 1]),
            *ops.depthwise_weight_gradient([images, images * 2], [], identity, SAME_PADDING),
        ]
        for name, operands, settings, like in [
            ("gemm", [x, w], [1], x),
            ("packed_gemm", [x, packed.data], [-1, 0, 0, 8], x),
            ("pointwise", [images], [0, 2, 3, 1], images),
            ("depthwise_forward", [images, filters], SAME_PADDING, images),
            ("depthwise_input_gradient", [images, filters], SAME_PADDING, images),
        ]:
            results += [*getattr(ops, name)(operands, [], identity, settings), torch.empty_like(like)]
            getattr(ops, name + "_out")(operands, [], identity, settings, results[-1])
        return results


def write_program(folder):
    inputs = tuple(torch.randn(shape) for shape in [(6, 8), (8, 8), (2, 2, 5, 4), (2, 1, 3, 3)])
    program = torch.export.export(EveryOp(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's own paths
    torch.export.save(program, folder / "program.pt2")
    torch.save((inputs, EveryOp()(*inputs)), folder / "program_results.pt")


def write_model(folder):
    llama = [LlamaConfig(hidden_size=8, intermediate_size=16, num_attention_heads=2, hidden_act=name)
             for name in ("silu", "gelu_pytorch_tanh")]  # fmt: skip
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3, groups=4),
        tt.nn.DepthwiseConv2d(4, 3, padding=1),
        nn.Flatten(2),
        nn.Conv1d(4, 4, 2, groups=4),
        nn.Linear(8, 8),
        tt.nn.MLP(8, 16, activation=tt.epilogues.relu),
        tt.nn.GatedMLP(8, 16),
        timm.layers.Mlp(8, 16),
        GPT2MLP(16, GPT2Config(n_embd=8, n_head=2)),
        *map(LlamaMLP, llama),
    ).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    tt.nn.convert(model)
    x = torch.randn(2, 4, 5, 5, requires_grad=True)
    y = model(x)
    stored = {"model": model, "traced": torch.fx.symbolic_trace(model[:5]), "x": x.detach(), "y": y.detach()}
    torch.save(stored | {"gradient": torch.autograd.grad(y.sum(), x)[0]}, folder / "model.pt")


def write_tuning(folder):
    os.environ["TRITON_TILES_CACHE"] = str(folder / "tuning")
    with tt.autotune():
        tt.linear(*torch.randn(2, 1024, 1024, dtype=torch.bfloat16, device="cuda"))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for name, write in (("program.pt2", write_program), ("model.pt", write_model), ("tuning", write_tuning)):
        if not (target / name).exists() and (name != "tuning" or torch.cuda.is_available()):
            torch.manual_seed(0)
            write(target)
