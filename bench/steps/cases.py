"""Which contenders run which work on which model."""

from dataclasses import dataclass

from bench.steps.networks import DECODERS, NETWORKS, Network

TRAINING, PREFILL, DECODING = "training", "prefill", "decoding"
OURS, OURS_LOGITS, COMPILED, EAGER, LIGER = "ours", "ours-logits", "compiled", "eager", "liger"
PEERS = (EAGER, COMPILED, LIGER)
# The contenders that share a process and its parameters. The first of them finds the caches empty.
PROCESSES = ((OURS, OURS_LOGITS), (COMPILED, EAGER), (LIGER,))
CONTENDERS = (OURS, OURS_LOGITS, *PEERS)


@dataclass(frozen=True)
class Case:
    network: Network
    mode: str

    @property
    def name(self) -> str:
        return f"{self.network.name}, {self.mode}"

    @property
    def group(self) -> str:
        return self.network.group if self.mode == TRAINING else self.mode

    @property
    def can_fuse_loss(self) -> bool:
        return self.network.is_language_model and self.mode == TRAINING

    @property
    def contenders(self) -> list[str]:
        if self.network.quantize:
            return [OURS]
        takes_part = {
            OURS_LOGITS: self.can_fuse_loss,
            COMPILED: self.mode != DECODING,  # every token changes the cache's shape
            LIGER: self.network.group == DECODERS,
        }
        return [name for name in CONTENDERS if takes_part.get(name, True)]


def _modes(network: Network) -> tuple[str, ...]:
    return (TRAINING, PREFILL, DECODING) if network.group == DECODERS and not network.adapted else (TRAINING,)


CASES = {case.name: case for case in (Case(network, mode) for network in NETWORKS for mode in _modes(network))}
