"""Launches compiled kernels on the GPU, with as little host work per call as Triton allows."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST, CudaLauncher

from .compiler import Variant, flat_types
from .device import describe_device
from .plan import Buffer, Descriptor, Int, Launch, Number, Pointer, leaves

_TFLOAT32 = 11  # CUtensorMapDataType: TMA rounds fp32 as it loads, where the tensor cores would truncate
_STREAM_AT = 3  # among a launcher's arguments, after the grid
_KERNELS_KEPT = 4096
_TENSOR_MAPS_KEPT = 64  # per descriptor. The caching allocator hands out the same few addresses again and again.

# Triton 3.6 gives all launchers' C modules one name, so loading one can overwrite what another thread has just loaded.
_launcher_lock = threading.Lock()

# Inductor's allocation, on the current GPU. It skips the dispatcher, which is most of what `torch.empty_strided` costs.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def _flattened(variant: Variant, arch: str) -> tuple[Any, list[dict[str, Any]]]:
    """The compiled kernel, and the compiler's choices for each of its descriptors."""
    compiled = variant.compile(arch)
    # Triton builds its launcher from this signature. Flat and free of constants it is quicker to call, tensor maps
    # can be reused, and descriptors may sit inside tuples, where Triton 3.6 would not find them.
    types = [flat for name in variant.run_time_types for flat in flat_types(name)]
    compiled.src = SimpleNamespace(signature=dict(enumerate(types)), constants={})
    if choices := getattr(compiled.metadata, "tensordesc_meta", None) or []:
        compiled.metadata = compiled.metadata._replace(tensordesc_meta=None)
    return compiled, choices


def build_launchers(variants: Iterable[Variant], arch: str, most_threads: int) -> None:
    """Fill Triton's cache on disk: 3.6 runs a C compiler for each signature. An error comes again at the launch."""

    def build(variant: Variant) -> None:
        compiled, _ = _flattened(variant, arch)
        CudaLauncher(compiled.src, compiled.metadata)

    # A launcher looks up the type of a tensor map once, as it loads, and that type exists only once the driver does.
    triton.runtime.driver.active  # noqa: B018
    with _launcher_lock, ThreadPoolExecutor(most_threads) as threads:
        for variant in variants:
            threads.submit(build, variant)


@functools.lru_cache(_KERNELS_KEPT)
def _load(variant: Variant, device: torch.device) -> tuple[Any, list[dict[str, Any]]]:
    compiled, choices = _flattened(variant, describe_device(device).arch)
    with _launcher_lock, torch.cuda.device(device):
        compiled._init_handles()
    compiled.module = None  # or Triton would unload it with this object, while a launch or a CUDA graph still uses it
    return compiled, choices


def _tensor_maps(descriptor: Descriptor, choices: dict[str, Any]) -> Callable[[int], Any]:
    """From a buffer's address to the descriptor's tensor map."""
    utils = triton.runtime.driver.active.utils
    encode = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
    element = _TFLOAT32 if descriptor.rounds_to_tf32 else TMA_DTYPE_DEVICE_TO_HOST[choices["elem_type"]]
    *outer, rows, columns = choices["block_size"]
    layout = (choices["swizzle"], choices["elem_size"], element, [*outer, descriptor.rows_moved or rows, columns])

    @functools.lru_cache(_TENSOR_MAPS_KEPT)
    def tensor_map(address: int) -> Any:
        return encode(address + descriptor.offset, *layout, list(descriptor.shape), list(descriptor.strides), 0)

    return tensor_map


def _entry(compiled: Any, metadata: tuple[int, ...]) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """The function that launches, its arguments after the stream, and whether it takes the kernel's as one list.

    Triton's wrapper around its C function only allocates scratch memory, so a kernel that needs none goes past it.
    """
    run, no_hooks, no_scratch = compiled.run, (None, None, None), (None, None)
    is_bare = type(run) is CudaLauncher and not getattr(run, "gsan_enabled", False)
    if not is_bare or run.global_scratch_size or run.profile_scratch_size:
        return run, (compiled.function, metadata, *no_hooks), False
    kernel = compiled.function, run.launch_cooperative_grid, run.launch_pdl
    if triton.__version__.startswith("3.6."):
        return run.launch, (*kernel, *no_scratch, metadata, *no_hooks), False
    return run.launch, (*kernel, metadata, *no_hooks, *no_scratch, run.arg_annotations, run.kernel_signature), True


class GpuLaunch:
    """A launch with everything but its buffers worked out."""

    def __init__(self, launch: Launch, device: torch.device) -> None:
        compiled, choices = _load(Variant.of(launch), device)
        self._programs, metadata = launch.programs // launch.cluster, compiled.packed_metadata
        if launch.cluster > 1:
            warps, _, shared_bytes = metadata
            metadata = warps, launch.cluster, shared_bytes
        self._run, self._leading, self._takes_list = _entry(compiled, metadata)
        self._values: list[Any] = [] if self._takes_list else [self._programs, 1, 1, None, *self._leading]
        self._pointers: list[tuple[int, int, int]] = []
        self._numbers: list[tuple[int, int, type]] = []
        self._descriptors: list[tuple[int, int, Callable[[int], Any]]] = []
        for _, leaf in leaves(launch.arguments):
            at = len(self._values)
            match leaf:
                case Int():
                    self._values.append(leaf.value)
                case Pointer():
                    self._values.append(None)
                    self._pointers.append((at, leaf.slot, leaf.offset))
                case Number():
                    self._values.append(None)
                    self._numbers.append((at, leaf.slot, float if leaf.dtype.is_floating_point else int))
                case Descriptor():
                    self._values += [None, *leaf.shape, *leaf.strides]
                    self._descriptors.append((at, leaf.slot, _tensor_maps(leaf, choices[len(self._descriptors)])))

    def __call__(self, buffers: Sequence[Any], stream: int) -> None:
        values = self._values.copy()
        for at, slot, offset in self._pointers:
            values[at] = buffers[slot].data_ptr() + offset
        for at, slot, number_type in self._numbers:
            values[at] = number_type(buffers[slot])
        for at, slot, tensor_map in self._descriptors:
            values[at] = tensor_map(buffers[slot].data_ptr())
        if self._takes_list:
            self._run(self._programs, 1, 1, stream, *self._leading, values)
        else:
            values[_STREAM_AT] = stream
            self._run(*values)


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def launch_all(
    launches: Sequence[GpuLaunch], inputs: Sequence[Any], wanted: Sequence[Buffer], index: int
) -> list[torch.Tensor]:
    """Launch in order on the current stream of GPU `index`, current or not, and return the `wanted` buffers."""
    current = torch._C._cuda_getDevice()
    # A new thread has no CUDA context until it sets a device, and a descriptor cannot be encoded without one.
    if current != index or not _thread.has_context:
        torch.cuda.set_device(index)
        _thread.has_context = current == index
    try:
        allocated = [*starmap(_allocate, wanted)]
        buffers, stream = [*inputs, *allocated], torch._C._cuda_getCurrentRawStream(index)
        for launch in launches:
            launch(buffers, stream)
        return allocated
    finally:
        if current != index:
            torch.cuda._maybe_exchange_device(current)  # `set_device` would open a context on a card that has none
