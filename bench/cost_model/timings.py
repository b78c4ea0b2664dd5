"""Timings of products, and how they are stored."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.cost_model.products import Product
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.device import Device


@dataclass(frozen=True)
class Timing:
    """Microseconds for a product: torch's in bf16, and ours in some configurations, the default first."""

    product: Product
    peer: float
    ours: dict[HopperConfig, float]
    failures: dict[HopperConfig, str] = field(default_factory=dict)


def as_json(timings: list[Timing], environment: dict[str, str]) -> dict[str, Any]:
    rows = [
        {
            "shape": each.product.shape,
            "kind": each.product.kind,
            "family": each.product.family,
            "peer": round(each.peer, 2),
            "ours": {json.dumps(_fields(config)): round(time, 2) for config, time in each.ours.items()},
            "failures": {json.dumps(_fields(config)): why for config, why in each.failures.items()},
        }
        for each in timings
    ]
    return {"environment": environment, "device": timings[0].product.device._asdict(), "rows": rows}


def load(path: Path) -> list[Timing]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    return [
        Timing(
            Product(tuple(row["shape"]), row["kind"], Device(**stored["device"]), row["family"]),
            row["peer"],
            {_config(json.loads(fields)): time for fields, time in row["ours"].items()},
            {_config(json.loads(fields)): why for fields, why in row.get("failures", {}).items()},
        )
        for row in stored["rows"]
    ]


def triton_version(environment: dict[str, str]) -> tuple[int, ...]:
    return tuple(map(int, environment["triton"].split(".")[:2]))


def _fields(config: HopperConfig) -> dict[str, Any]:
    """Those that differ from their defaults."""
    fields = {name: value for name, value in config._asdict().items() if value != config._field_defaults.get(name)}
    return fields | ({"tail": (config.tail[0], _fields(config.tail[1]))} if config.tail else {})


def _config(fields: dict[str, Any]) -> HopperConfig:
    tail = fields.get("tail")
    config = HopperConfig(**fields)
    return config._replace(cluster=(config.cluster[0], config.cluster[1]), tail=tail and (tail[0], _config(tail[1])))
