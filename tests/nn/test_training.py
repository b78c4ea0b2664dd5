"""A small Llama with fused layers and a fused loss learns as it does in eager torch."""

import copy

import pytest
import torch

import triton_tiles as tt
from tests.nn.families import branches_behind, fused_steps
from tests.support import DEVICE

transformers = pytest.importorskip("transformers")

LAYERS = 2
VOCABULARY = 512
WINDOW = 10  # steps whose losses are averaged


def small_llama(width=256, head=64):
    heads = width // head
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).to(DEVICE).train()


def token_stream(steps=200, batch=8, length=64):
    """A Markov chain in which each token has four successors, so the loss can fall from log 512 to log 4."""
    successors = torch.randint(VOCABULARY, (VOCABULARY, 4))
    columns = [torch.randint(VOCABULARY, (steps, batch))]
    for choices in torch.randint(4, (length - 1, steps, batch)):
        columns.append(successors[columns[-1], choices])
    return torch.stack(columns, -1).to(DEVICE)


def train(model, batches, dtype):
    """The loss of each step, and how many fused branches the last one ran."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4), []
    scaler = torch.amp.GradScaler(DEVICE, enabled=dtype == torch.float16)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype):
            loss = model(batch, labels=batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return torch.stack(losses), branches_behind(loss)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*loss.* not fused", "error:fuse_loss")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_two_hundred_steps_follow_the_eager_loss_curve(dtype):
    theirs, batches = small_llama(), token_stream()
    ours = tt.nn.convert(copy.deepcopy(theirs), fuse_loss=True)
    (found, branches), (expected, _) = train(ours, batches, dtype), train(theirs, batches, dtype)
    assert [fused_steps(layer) for layer in ours.model.layers] == ["norm 3 | 1 | norm gated 1"] * LAYERS
    assert branches >= 3 * LAYERS
    found, expected = (losses.view(-1, WINDOW).mean(1) for losses in (found, expected))
    assert found[-1] < 0.5 * found[0]
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0)
