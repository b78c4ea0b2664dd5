"""`generate`, against transformers' own loop and its compiled static cache."""

from bench.generation.cases import BF16, INT4, MODELS, GenerationCase
from bench.suite import Suite

CASES = [
    GenerationCase(model, format, batch, prompt)
    for model in MODELS
    for batch in (1, 8, 32)
    for prompt in (200, 4000)
    for format in (BF16, INT4)
]
SUITES = [
    Suite(
        "generation",
        "A greedy `generate` of 128 tokens, with its prompt, for each new token. Whole models with random weights. The "
        'peers are in bf16, and the compiled one is `cache_implementation="static"`.',
        CASES,
        unit="ms",
    )
]
