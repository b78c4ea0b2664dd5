"""What a caller gives `generate` works as in transformers' own loop."""

import copy

import pytest
import torch

from tests.integrations.generation.helpers import (
    assert_generate_alike,
    assert_same_cache,
    assert_same_output,
    cache_of,
    generate,
    outcome,
    prompts,
)
from tests.nn.families import tokens, twins
from tests.support import DEVICE, recording

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # its new name is too new
transformers = pytest.importorskip("transformers")


class Witness:
    """A logits processor, a stopping criterion and a streamer, which notes all that it is shown."""

    def __init__(self, stops_at):
        self.seen, self._stops_at = [], stops_at

    def process(self, input_ids, scores):
        self.seen.append(("process", input_ids.tolist(), scores.dtype))
        scores[:, 5] += 1  # in place
        return scores

    def stop(self, input_ids, scores):
        self.seen.append(("stop", input_ids.tolist(), len(scores)))
        return torch.tensor([input_ids.shape[1] >= length for length in self._stops_at], device=input_ids.device)

    def put(self, value):
        self.seen.append(("put", value.tolist(), value.device.type))

    def end(self):
        self.seen.append("end")


def test_processors_criteria_streamers_and_the_generator_see_no_step_ahead():
    results = []
    for model in twins("mistral", sliding_window=4):
        witness = Witness(stops_at=(6, 8))
        own = {"logits_processor": [witness.process], "stopping_criteria": [witness.stop], "streamer": witness}
        sampling = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "output_scores": True}
        output = generate(model, max_new_tokens=10**9, eos_token_id=2, **own, **sampling)
        results.append((output, witness.seen, torch.rand(3, device=DEVICE).tolist(), outcome(model)))
    (found, *ours, how), (expected, *theirs, _) = results
    assert (how, ours) == ("replayed", theirs)
    assert found.sequences.shape == (2, 8)
    assert_same_output(found, expected)
    assert_same_cache(cache_of(found), cache_of(expected))


def test_rows_end_at_their_own_eos_and_the_result_is_a_tensor():
    ours, theirs = twins()
    free = generate(theirs).sequences
    plain = {"eos_token_id": [free[0, 5].item(), free[1, 7].item()], "return_dict_in_generate": False}
    plain |= {"max_new_tokens": 9, "output_logits": False}
    found = generate(ours, **plain)
    assert outcome(ours) == "replayed"
    assert torch.equal(found, generate(theirs, **plain))
    assert found.shape[1] <= 8
    assert found[0, -1] == 0


def test_plain_greedy_decoding_streams_its_tokens_and_takes_the_first_of_equal_logits():
    results = []
    for model in twins():
        model.lm_head.weight.data[24:] = model.lm_head.weight.data[:24]
        witness = Witness(stops_at=())
        found = generate(model, streamer=witness, return_dict_in_generate=False, output_logits=False)
        results.append((found.tolist(), witness.seen, outcome(model)))
    assert results[0] == (*results[1][:2], "replayed")


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("granite", {"logits_scaling": -2.0})])
def test_the_head_takes_the_argmax_unless_the_model_changes_its_logits(family, options):
    ours, theirs = twins(family, **options)
    plain = {"return_dict_in_generate": False, "output_logits": False}
    with recording() as plans:
        assert torch.equal(generate(ours, **plain), generate(theirs, **plain))
    *_, choosing = (x.name for plan in plans for x in plan.launches if x.name.endswith("amax"))
    assert choosing.startswith("portable_gemm" if family == "llama" else "pointwise")


@pytest.mark.parametrize("knows_windows", [True, False])
def test_a_conversation_goes_on_from_the_callers_cache(knows_windows, captures):
    outputs = []
    for model in twins("mistral", sliding_window=4):
        cache = transformers.DynamicCache(config=model.config if knows_windows else None)
        first = generate(model, input_ids=tokens(2, 2), past_key_values=cache, max_new_tokens=2)
        ids = torch.cat([first.sequences, tokens(2, 2)], 1)
        outputs.append(generate(model, input_ids=ids, attention_mask=torch.ones_like(ids), past_key_values=cache))
        assert cache_of(outputs[-1]) is cache
    assert len(captures) == 1
    assert_same_output(*outputs)
    assert_same_cache(*map(cache_of, outputs))


def test_a_returned_cache_is_not_written_by_later_calls():
    ours, _ = twins()
    first = generate(ours, max_new_tokens=2)
    kept = copy.deepcopy(first)
    generate(ours, max_new_tokens=2, **prompts(length=3))
    assert_same_output(first, kept, tolerance=0)
    assert_same_cache(cache_of(first), cache_of(kept))


def test_embeddings_and_several_sequences_for_a_prompt():
    ours, theirs = twins()
    embeddings = theirs.get_input_embeddings()(tokens(1, 5)).detach()
    sampling = {"do_sample": True, "num_return_sequences": 2}
    assert_generate_alike(ours, theirs, input_ids=None, inputs_embeds=embeddings, **sampling)


def test_no_step_runs_ahead_past_the_table_of_positions():
    ours, theirs = twins("gpt2", max_position_embeddings=6)
    stop = [Witness(stops_at=(7, 7)).stop]
    assert_generate_alike(ours, theirs, stopping_criteria=stop, max_new_tokens=9, output_scores=True)


def test_an_error_in_a_processor_leaves_the_callers_cache_and_the_model_whole():
    def failing(input_ids, scores):
        if input_ids.shape[1] == 6:
            raise KeyboardInterrupt
        return scores

    ours, theirs = twins()
    caches = [transformers.DynamicCache(config=model.config) for model in (ours, theirs)]
    for model, cache in zip((ours, theirs), caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            generate(model, logits_processor=[failing], past_key_values=cache)
    assert_same_cache(*caches)
    assert_generate_alike(ours, theirs, max_new_tokens=2)


def test_autocast_and_inference_mode():
    ours, theirs = twins()
    with torch.inference_mode():
        assert_generate_alike(ours, theirs, max_new_tokens=2)
    assert_generate_alike(ours, theirs, max_new_tokens=2)
    for _ in range(2):  # the casts of the first round are gone in the second
        with torch.autocast(DEVICE, torch.bfloat16):
            found, expected = (generate(x, max_new_tokens=2) for x in (ours, theirs))
        assert outcome(ours) == "replayed"
        assert_same_output(found, expected, tolerance=0.05)
        for parameter in (*ours.parameters(), *theirs.parameters()):
            parameter.data.mul_(1.2)
