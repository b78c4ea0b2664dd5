"""A block may read its arguments' attributes and items, and set them."""

import collections
import copy
import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.nn.families import assert_agree, assert_train_alike, fused_steps, tiny, tokens
from tests.nn.test_confirmation import WIDTH, assert_alike, misleading, reason, rows, twins
from tests.support import DEVICE, randn

Pair = collections.namedtuple("Pair", "scale shift")


@dataclasses.dataclass
class Context:
    scale: torch.Tensor
    is_sharp: bool = False


def by_context(self, x, context):
    y = self.mlp(x) * context.scale
    return y.relu() if context.is_sharp else y


def by_items(self, x, items):
    return self.mlp(x) * items["scale"] + items.get("shift", 1.0)


def unpacking(self, x, pair):
    scale, shift = pair
    return self.mlp(x) * scale + shift


def same_or_not(self, x, items):
    return self.mlp(x) * (2.0 if items[0] is x else 3.0)


# Each with what it is given in turn, from the input.
READS = {
    "attributes": (by_context, lambda x: [Context(x.sin()), Context(x.cos(), True), Context(randn(WIDTH))]),
    "a dictionary": (by_items, lambda x: [{"scale": x.sin()}, {"scale": x.cos(), "shift": x.tanh()}]),
    "a UserDict": (by_items, lambda x: [collections.UserDict(scale=y) for y in (x.sin(), x.cos())]),
    "a list": (unpacking, lambda x: [[x.sin(), x.cos()], [x.cos(), x.tanh()]]),
    "a named tuple": (lambda s, x, pair: s.mlp(x) * pair.shift, lambda x: [Pair(x, x.sin()), Pair(x, x.cos())]),
    "the input itself": (same_or_not, lambda x: [[x], [x.clone()], [x]]),
}


@pytest.mark.parametrize("name", READS)
def test_each_call_reads_its_own_arguments(name):
    body, arguments = READS[name]
    ours, theirs = twins(body)
    for x in (rows(3), rows(4)):
        for argument in arguments(x):
            assert_alike(ours, theirs, x, argument)
            assert fused_steps(ours), reason(ours)
    assert ours._traces.count <= 3


def storing(self, x, items):
    items["hidden"] = (hidden := self.a(x).tanh()), 1
    return self.b(hidden).sin()


def counting(self, x, items):
    items["total"] = items["total"] + 1
    return self.mlp(x) * items["total"]


def storing_what_the_trace_does_not(self, x, items):
    items["total"] = x if misleading(self) else items["total"]
    return self.mlp(x)


@pytest.mark.parametrize(
    ("body", "why"),
    [(storing, None), (counting, None), (storing_what_the_trace_does_not, "stores other values")],
)
def test_an_item_is_set_once_for_each_call(body, why):
    ours, theirs = twins(body)
    mine, its = ({"total": torch.zeros(WIDTH, device=DEVICE)} for _ in range(2))
    for x in (rows(), rows()):
        assert_agree([ours(x, mine)], [theirs(x, its)])
        torch.testing.assert_close(mine, its, atol=1e-4, rtol=1e-4)
        assert why in reason(ours) if why else fused_steps(ours)


@dataclasses.dataclass
class Past:
    keys: torch.Tensor | None = None
    values: torch.Tensor | None = None


def attending(self, x, past):
    """Returns the keys and values so far, too."""
    q = self.mlp(x).tanh().unflatten(-1, (2, -1)).transpose(1, 2)
    k, v = q.sin(), q.cos()
    if past is not None:
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
    return F.scaled_dot_product_attention(q, k, v), (k, v)


def with_attributes(self, x, past):
    heads = self.mlp(x).tanh().unflatten(-1, (2, -1)).transpose(1, 2)
    past.keys = heads if past.keys is None else torch.cat([past.keys, heads], 2)
    past.values = heads.cos() if past.values is None else torch.cat([past.values, heads.cos()], 2)
    return F.scaled_dot_product_attention(heads, past.keys, past.values), past


@pytest.mark.parametrize(("body", "empty"), [(attending, lambda: None), (with_attributes, Past)])
@torch.no_grad()
def test_a_cache_of_ones_own_grows(body, empty):
    (ours, theirs), mine, its = twins(body), empty(), empty()
    for length in (4, 1, 1, 3):
        x = randn(2, length, WIDTH)
        (found, mine), (expected, its) = ours(x, mine), theirs(x, its)
        assert_agree([found], [expected])
        assert fused_steps(ours), reason(ours)
    assert ours._traces.count == 2


def test_a_short_table_is_cut_to_the_tokens():
    ours, theirs = twins(lambda self, x: self.mlp(x) * self.positions[None, : x.shape[1]])
    for block in (ours, theirs):
        block.register_buffer("positions", torch.linspace(1, 2, 6 * WIDTH, device=DEVICE).view(6, WIDTH))
    for length in (3, 6):
        assert_alike(ours, theirs, randn(2, length, WIDTH))
        assert fused_steps(ours), reason(ours)
    assert ours._traces.count == 1
    with pytest.raises(RuntimeError, match="must match"):
        ours(randn(2, 7, WIDTH))


class Overwriting:
    """A cache that keeps one tensor."""

    def __init__(self):
        self.kept = torch.zeros(WIDTH, device=DEVICE)

    def get_seq_length(self):
        return 1

    def update(self, key, value):
        self.kept.add_(1)
        return key, value


def test_a_caches_tensor_is_read_before_its_update():
    def body(self, x, cache):
        y = self.a(x) + cache.kept
        cache.update(x, x)
        return y.tanh()

    (ours, theirs), x = twins(body), rows()
    assert_agree([ours(x, Overwriting())], [theirs(x, Overwriting())])


def test_a_missing_item_raises_as_it_did():
    ours, _ = twins(by_items)
    ours(rows(), {"scale": rows()})
    with pytest.raises(KeyError, match="scale"):
        ours(rows(), {})


def test_gemma_4_shares_keys_and_values_between_fused_layers():
    options = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    options |= {"global_head_dim": 16, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 48}
    theirs = tiny("gemma4_text", **options)
    ours = tt.nn.convert(copy.deepcopy(theirs))
    assert_train_alike(ours, theirs)
    for layer in ours.model.layers:
        assert fused_steps(layer), reason(layer)


@torch.no_grad()
def decoded(model, encoded):
    """The logits of a prompt, and of two tokens after it."""
    cache, logits = None, []
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for ids in tokens().split([3, 1, 1], 1):
        output = model(encoder_outputs=(encoded,), decoder_input_ids=ids, use_cache=True, **{name: cache})
        cache = output.get("cache") or output.past_key_values
        logits.append(output.logits)
    return logits


SEQUENCE_TO_SEQUENCE = {
    "whisper": {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "pad_token_id": 0},
    "t5": {"num_layers": 1, "num_decoder_layers": 2, "num_heads": 2, "d_kv": 16, "d_ff": 32},
}


@pytest.mark.parametrize("family", SEQUENCE_TO_SEQUENCE)
def test_cross_attention_fills_its_cache_and_then_reads_it(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, d_model=32, vocab_size=48, **SEQUENCE_TO_SEQUENCE[family])
    kind = transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else transformers.AutoModelForSeq2SeqLM
    theirs = kind.from_config(config).to(DEVICE).eval()
    ours, encoded = tt.nn.convert(copy.deepcopy(theirs)), randn(2, 7, 32)
    assert_agree(decoded(ours, encoded), decoded(theirs, encoded))
    for block in ours.model.decoder.layers if family == "whisper" else ours.decoder.block[1].layer:
        assert fused_steps(block), reason(block)
        assert block._traces.count <= 3
