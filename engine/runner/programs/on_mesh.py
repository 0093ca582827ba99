"""Jits a function to run once on each device, with its large arguments donated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...distributed.sharding import REPLICATED, SHARDED

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # AVX-512, where the processor has it
}


class Arg(NamedTuple):
    """How a program takes one argument. A donated one is updated in place, and must be returned."""

    sharding: PartitionSpec
    donated: bool = False


INPUT = Arg(REPLICATED)
WEIGHTS = Arg(SHARDED)
UPDATED_WEIGHTS = Arg(SHARDED, donated=True)
GRAMMAR_MASK = Arg(SHARDED)
KV_CACHES = Arg(SHARDED, donated=True)
PAGE_TABLES = Arg(REPLICATED, donated=True)
SAMPLER_STATE = Arg(REPLICATED, donated=True)
HELD_ROWS = Arg(REPLICATED, donated=True)


def jit_on_mesh(
    mesh: Mesh, function: Callable[..., Any], args: Sequence[Arg], outputs: Any = REPLICATED
) -> Any:
    """Jit `function` to run once on each device. `args` describes its arguments, by position."""
    inputs = tuple(arg.sharding for arg in args)
    on_each_device = jax.shard_map(
        function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
    )
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (inputs, outputs))
    return jax.jit(
        on_each_device,
        in_shardings=shardings[0],
        out_shardings=shardings[1],
        compiler_options=_COMPILER_OPTIONS.get(mesh.devices[0].platform),
        donate_argnums=[index for index, arg in enumerate(args) if arg.donated],
    )
