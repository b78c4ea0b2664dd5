"""Whole models, converted, against eager, torch.compile and Liger."""

from bench.steps import networks, other_models
from bench.steps.batches import Padding
from bench.steps.cases import (
    BOTH_PASSES,
    COMPILED,
    DECODING,
    EAGER,
    LIGER,
    OURS_COMPILED,
    OURS_LOGITS,
    PREFILL,
    TRAINING,
    StepCase,
)
from bench.steps.networks import DECODERS, ENCODERS, Network
from bench.suite import OURS, Suite

PROMPTS = Padding(sequences=4, median=300, longest=1024)
SENTENCES = Padding(sequences=32, median=60, longest=512, masked=True)


def cases_of(network: Network) -> list[StepCase]:
    ours = (OURS, OURS_LOGITS) if network.is_language_model else (OURS,)
    liger = (LIGER,) if network.group == DECODERS else ()
    cases = [StepCase(network, TRAINING, (*ours, EAGER, COMPILED, *liger), network.group)]
    if network.group == DECODERS and not network.adapted:
        cases.append(StepCase(network, PREFILL, (OURS, EAGER, COMPILED, LIGER), PREFILL))
        # Not compiled, as every token changes the cache's shape.
        cases.append(StepCase(network, DECODING, (OURS, EAGER, LIGER), DECODING))
    return cases


def _against_compiled(network: Network, mode: str) -> StepCase:
    return StepCase(network, mode, (OURS, COMPILED), network.group)


SUITES = [
    Suite(
        "fine-tuning",
        "Training steps of whole models, with their real vocabularies, on padded batches whose length changes with "
        "each step. Llama is checkpointed, and BERT is a masked language model.",
        [
            StepCase(networks.WHOLE_QWEN, TRAINING, (OURS, EAGER, COMPILED, LIGER), padding=PROMPTS),
            StepCase(networks.WHOLE_LLAMA, TRAINING, (OURS, EAGER, COMPILED, LIGER), padding=PROMPTS),
            StepCase(networks.WHOLE_BERT, TRAINING, (OURS, EAGER, COMPILED), padding=SENTENCES),
        ],
        unit="ms",
    ),
    Suite(
        "steps",
        "Training steps, prefill and decoding on one large batch. Decoders, BERT and ViT are cut to 4 layers, and "
        "their vocabularies in proportion.",
        [case for network in networks.DENSE for case in cases_of(network)],
        unit="ms",
    ),
    Suite(
        "steps-training",
        "The training steps of the steps suite's decoders and encoders, against torch.compile alone.",
        [_against_compiled(each, TRAINING) for each in networks.DENSE if each.group in (DECODERS, ENCODERS)],
        unit="ms",
    ),
    Suite(
        "steps-experts",
        "A training step of a mixture of experts, cut as in the steps suite. The peers run transformers' "
        "`grouped_mm` experts.",
        cases_of(networks.LARGE_MIXTURE),
        unit="ms",
    ),
    Suite(
        "steps-int4",
        'The LoRA step of the steps suite, on bf16 weights and after `convert(quantize="int4")`. It has no peer.',
        [StepCase(network, TRAINING, (OURS,)) for network in (networks.LORA, networks.LORA_ON_INT4)],
        unit="ms",
    ),
    Suite(
        "steps-short",
        "Steps of many short kernels, against torch.compile: both passes of mixtures of experts at 8,192 tokens, cut "
        "as in the steps suite and without the optimizer, and training steps of ConvNeXt-T.",
        [
            *(_against_compiled(each, BOTH_PASSES) for each in (networks.LARGE_MIXTURE, networks.SMALL_MIXTURE)),
            *(_against_compiled(networks.convnext_tiny(f"ConvNeXt-T, {n} images", n), TRAINING) for n in (64, 128)),
        ],
        unit="ms",
    ),
    Suite(
        "other-models",
        "Both passes of models other than Llama's relatives, cut as in the steps suite. Qwen3.5 runs transformers' own "
        "linear attention.",
        [StepCase(network, BOTH_PASSES, (OURS, EAGER, COMPILED)) for network in other_models.OTHERS],
        unit="ms",
    ),
    Suite(
        "steps-compiled",
        "`convert` followed by torch.compile, against torch.compile alone, on training steps of the steps suite.",
        [StepCase(network, TRAINING, (OURS_COMPILED, COMPILED)) for network in (networks.QWEN, networks.VIT)],
        unit="ms",
    ),
]
