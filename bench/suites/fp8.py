"""Training in fp8, against torch.compile in bf16 and with torchao's recipes."""

from bench.steps import networks
from bench.steps.cases import BOTH_PASSES, COMPILED, OURS_FP8, TORCHAO_RECIPES, StepCase
from bench.suite import Suite

_GROUPS = {
    "3,072 wide and more": ["Phi-3-mini", "Llama-3-8B"],
    "1,536 to 2,560 wide": ["Qwen2.5-1.5B", "Qwen3-4B"],
    "1,152 wide": ["Gemma-3-1B"],
    "LoRA": [networks.LORA.name],
    "experts": [networks.LARGE_MIXTURE.name],
}
_NETWORKS = {network.name: network for network in (*networks.DENSE, networks.LARGE_MIXTURE)}

SUITES = [
    Suite(
        "fp8",
        'Both passes of the steps suite\'s decoders after `convert(precision="fp8")`, without the optimizer. All peers '
        "are compiled, and torchao leaves experts in bf16.",
        [
            StepCase(_NETWORKS[name], BOTH_PASSES, (OURS_FP8, COMPILED, *TORCHAO_RECIPES), group)
            for group, names in _GROUPS.items()
            for name in names
        ],
        unit="ms",
    )
]
