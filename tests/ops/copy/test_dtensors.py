"""Only products take DTensors. Copies and convolutions say so."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import triton_tiles as tt


@pytest.fixture
def sharded():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda x: DTensor.from_local(x, mesh, [Shard(0)])
    dist.destroy_process_group()


def test_the_distributed_argument_is_named(sharded):
    x, weight = torch.ones(2, 4, 6, 6), torch.ones(4, 1, 3, 3)
    for name, call in [
        ("x", lambda: tt.copy(sharded(x))),
        ("out", lambda: tt.copy(x, out=sharded(x.clone()))),
        ("x", lambda: tt.pack(sharded(x), tt.layouts.ChannelInterleaved(3))),
        ("x", lambda: tt.depthwise_conv2d(sharded(x), sharded(weight))),
        ("weight", lambda: tt.depthwise_conv2d(x, sharded(weight))),
    ]:
        with pytest.raises(TypeError, match=f"^{name} is a DTensor"):
            call()
