"""Calls a Triton kernel from JAX: Triton compiles it to PTX, and XLA launches that.

XLA treats the PTX like a kernel of its own, so it records the launch in CUDA graphs. It does not
record jax-triton's calls before jax 0.12.
"""

import functools
import hashlib
import json
import re
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ....sampling.shapes import Array
from ...distributed.compilations import cache_folder

ADA_CAPABILITY, H100_CAPABILITY = 89, 90
WARP_SIZE = 32
# Triton appends two pointers to a kernel's parameters, for scratch memory that ours never use.
_SCRATCH = [jax.ShapeDtypeStruct((16,), "uint8")] * 2


class Specialization(NamedTuple):
    """All that decides a kernel's PTX. The sizes of its arrays and of its grid do not."""

    kernel: Any
    dtypes: tuple[tuple[str, str], ...]  # of the array parameters, by name
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int


class Ptx(NamedTuple):
    name: str
    text: str
    shared_bytes: int
    threads: int  # in a block


def launch(
    kernel: Any,
    inputs: Sequence[Array | None],
    outputs: Sequence[jax.ShapeDtypeStruct],
    /,
    *,
    grid: int,
    warps: int,
    stages: int,
    interpret: bool,
    in_place: int = 0,
    **constants: Any,
) -> Sequence[Array]:
    """Run `grid` programs of a kernel whose parameters are `inputs`, `outputs` and `constants`.

    The last `in_place` inputs are updated in place, and become the first outputs.
    """
    named = dict(zip(kernel.arg_names, [*inputs, *outputs], strict=False))
    constants |= {name: None for name, array in named.items() if array is None}
    dtypes = tuple((name, each.dtype.name) for name, each in named.items() if each is not None)
    operands = [each for each in inputs if each is not None]
    aliases = {len(operands) - in_place + index: index for index in range(in_place)}
    if interpret:
        from .interpreter import interpreted

        names = [name for name, _ in dtypes]
        return interpreted(kernel, grid, names, constants, outputs, aliases)(*operands)

    wanted = Specialization(kernel, dtypes, tuple(constants.items()), warps, stages)
    ptx = ptx_for(wanted, _capability())
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", [*outputs, *_SCRATCH], input_output_aliases=aliases
    )
    return call(
        *operands,
        name=ptx.name,
        kernel_type="ptx",
        kernel_data=ptx.text,
        shared_mem_bytes=ptx.shared_bytes,
        **_dimensions("grid", grid),
        **_dimensions("block", ptx.threads),
    )[: len(outputs)]


@functools.cache
def ptx_for(wanted: Specialization, capability: int) -> Ptx:
    """Load the PTX from an earlier run, or else compile and keep it.

    Triton's own cache is not used, since it serves an entry that is cut short, and never mends one.
    """
    source, options = _source_and_options(wanted, capability)
    key = repr([triton.__version__, capability, source.hash(), options])
    folder = cache_folder("ptx")
    path = folder and folder / hashlib.sha256(key.encode()).hexdigest()
    if path:
        with suppress(OSError, zlib.error):  # zlib's checksum finds a damaged or half-written file
            return Ptx(*json.loads(zlib.decompress(path.read_bytes())))
    compiled = compile_kernel(wanted, capability)
    facts = compiled.metadata
    ptx = Ptx(facts.name, compiled.asm["ptx"], facts.shared, facts.num_warps * WARP_SIZE)
    if path:
        with suppress(OSError):
            path.write_bytes(zlib.compress(json.dumps(ptx).encode()))
    return ptx


def _source_and_options(wanted: Specialization, capability: int) -> tuple[Any, dict[str, Any]]:
    kernel = wanted.kernel
    pointers = {name: f"*{getattr(tl, dtype).mangle()}" for name, dtype in wanted.dtypes}
    # XLA aligns every buffer to 16 bytes or more. Triton vectorises only if it is told so.
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    signature = {name: pointers.get(name, "constexpr") for name in kernel.arg_names}
    options = {
        "num_warps": wanted.warps,
        "num_stages": wanted.stages,
        "enable_fp_fusion": True,
        # The driver assembles the PTX, and may be older than Triton. Blackwell needs PTX 8.8.
        "ptx_version": 87 if capability < 100 else 88,
    }
    return ASTSource(kernel, signature, dict(wanted.constants), aligned), options


def compile_kernel(wanted: Specialization, capability: int) -> Any:
    """Compile for a compute capability, such as 90 for an H100. This needs no GPU."""
    source, options = _source_and_options(wanted, capability)
    with tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.compilation.disable_line_info = folder, True
        compiled: Any = triton.compile(source, GPUTarget("cuda", capability, WARP_SIZE), options)
    # XLA cannot check what it passes to the PTX, and a mismatch would crash the card.
    parameters = re.findall(r"\.param \.u64 .*_param_\d+", compiled.asm["ptx"])
    scratch_bytes = compiled.metadata.global_scratch_size + compiled.metadata.profile_scratch_size
    if scratch_bytes or len(parameters) != len(wanted.dtypes) + len(_SCRATCH):
        raise RuntimeError(f"triton {triton.__version__} passes arguments in an unknown way")
    return compiled


def has_fp8() -> bool:
    """Whether this host's cards can convert from FP8. Triton refuses the type for older ones."""
    return _capability() >= ADA_CAPABILITY


def _capability() -> int:
    """That of this host's cards. With none, the program is being compiled for an H100."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return H100_CAPABILITY
    return int(device.compute_capability.replace(".", ""))


def _dimensions(name: str, size: int) -> dict[str, int]:
    return {f"{name}_x": size, f"{name}_y": 1, f"{name}_z": 1}
