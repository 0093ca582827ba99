"""Compares the native CPU kernels with the XLA path, on a narrow copy of the model.

Each function returns the largest error as a multiple of its tolerance, so at most 1 passes.
Attention has its own self-test, in attention/self_test.py.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ....sampling import SamplingParams, make_state
from ....sampling.bitmask import ALL_ONES, grammar_word_count
from ....sampling.ops.sampler import XLA_KERNELS, choose
from ....sampling.shapes import Array
from ...architecture import Architecture, LayerKind
from ...architecture.state import LayerState, PagedState
from ...attention.cache import RecurrentCache, RecurrentMetadata
from ...config import Numerics
from ...distributed.sharding import AXIS, REPLICATED
from ...kernels.cpu.sampler import SAMPLER_KERNELS
from ...layers.linear.lora import with_adapter, with_slots
from ...layers.quantization.int8 import Int8
from ...layers.rotary import rotary_cos_sin
from ...layers.step import StepInputs
from ...loader.assemble import apply_methods
from ...models.decoder import EmbedAndHead, Layer
from ...models.lora import lora_specs
from ...models.tensors import specs

ROWS = 32
LIVE_ROWS = (*range(1, 13), 29)  # unpadded row counts: every tile height, then several tiles
FILTERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 5},
    {"top_k": 300, "top_p": 0.8},
    {"temperature": 1.7, "top_p": 0.9},
    {"min_p": 0.05, "repetition_penalty": 1.5, "allowed_token_ids": range(0, 1000, 3)},
    {"frequency_penalty": 0.5, "presence_penalty": 1},
]


class _NoAttention(NamedTuple):
    """Stands in for a `PagedCache`, with a result that depends on every query, key and value."""

    state: PagedState
    written: Any = 0

    def write(self, keys: Array, values: Array | None) -> "_NoAttention":
        return self._replace(written=keys if values is None else keys + values)

    def attend(self, queries: Array, sinks: Array | None = None) -> tuple[Array, "_NoAttention"]:
        queries = queries if sinks is None else queries + sinks[:, None]
        return (queries + self.written)[..., : self.state.latent_size], self


def _empty_cache(state: LayerState, num_valid: Array) -> Any:
    """A recurrent state takes the valid tokens as one sequence."""
    if isinstance(state, PagedState):
        return _NoAttention(state)
    batch = RecurrentMetadata(
        row_count=jnp.int32(1),
        decode_count=jnp.int32(num_valid == 1),
        query_starts=jnp.array([0, num_valid]),
        read_entries=jnp.zeros(1, jnp.int32),
        write_entries=jnp.int32(jnp.arange(ROWS) == num_valid - 1),
    )
    return RecurrentCache(batch, tuple(jnp.zeros((2, *a.shape), a.dtype) for a in state.arrays))


def distinct_kinds(arch: Architecture) -> list[LayerKind]:
    """A few layers that between them have each form of mixer and of MLP, and each method."""
    by_mixer = {(*kind.mixer.specs(arch), kind.mixer.rotary is None): kind for kind in arch.layers}
    by_mlp = {tuple(kind.mlp.specs(arch)): kind for kind in (*arch.layers, *by_mixer.values())}
    chosen = [*by_mixer.values(), *by_mlp.values()]
    by_method = {method: kind for kind in (*arch.layers, *chosen) for _, method in kind.methods}
    return list(dict.fromkeys([*chosen, *by_method.values()]))


def layer_error_in_tolerances(arch: Architecture, kind: LayerKind, numerics: Numerics) -> float:
    """Compare one layer and the LM head, with random weights of the dtype that is served."""
    kind = replace(kind, mixer=kind.mixer.narrowed(), mlp=kind.mlp.narrowed())
    arch = replace(arch, hidden_size=72, vocab_size=150, context_length=ROWS)
    rng, tensor_specs = np.random.default_rng(0), specs(arch, kind) | specs(arch, None)
    if lora := numerics.lora and numerics.lora._replace(slots=2, rank=5):
        factors = lora_specs(arch, kind, lora) | lora_specs(arch, None, lora)
        tensor_specs |= {name: spec._replace(is_large=True) for name, spec in factors.items()}
    tensors = {
        name: rng.normal(0, spec.shape[-1] ** -0.5 if spec.is_large else 0.5, spec.shape)
        .astype(numerics.weight_dtype)
        .astype(np.float32)
        for name, spec in tensor_specs.items()
    }
    x = rng.normal(0, 1, (ROWS, arch.hidden_size)).astype(np.float32)

    def compiled(numerics: Numerics) -> Any:
        def run(tensors: dict[str, Array], x: Array, num_valid: Array) -> Array:
            tensors = apply_methods(apply_methods(tensors, arch, kind), arch, None)
            positions, rotary = jnp.arange(ROWS), kind.mixer.rotary
            cos_sin = rotary and rotary_cos_sin(positions, rotary)
            step = StepInputs(num_valid, positions, cos_sin, ids=positions, embeddings=x)
            cache = _empty_cache(kind.mixer.state(1), num_valid)
            modules = Layer(tensors, arch, kind, numerics), EmbedAndHead(tensors, arch, numerics)
            if lora:  # the rows have no adapter, an empty slot and the full one in turn
                modules = with_slots(
                    with_adapter(modules, jnp.int32(1), tensors), positions % 3 - 1
                )
            layer, ends = modules
            return jnp.concatenate([layer(x, cache, step)[0], ends.logits(x, num_valid)], axis=1)

        mesh = Mesh(np.array(jax.local_devices()[:1]), (AXIS,))
        return jax.jit(
            jax.shard_map(
                run, mesh=mesh, in_specs=REPLICATED, out_specs=REPLICATED, check_vma=False
            )
        )

    native, plain = (
        compiled(replace(numerics, lora=lora)),
        compiled(Numerics("float32", "cpu", lora=lora)),
    )
    expected = np.asarray(plain(tensors, x, np.int32(ROWS)))
    errors = [
        np.abs(
            np.asarray(native(tensors, x, np.int32(num_valid)))[:num_valid] - expected[:num_valid]
        ).max()
        for num_valid in LIVE_ROWS
    ]
    # In int8, a difference in the last bit can round an activation to the next of its 255 levels.
    rounds = any(isinstance(method, Int8) for _, method in kind.methods)
    return float(np.nan_to_num(np.max(errors) / (5e-2 if rounds else 1e-3), nan=np.inf))


def sampler_error_in_tolerances() -> float:
    vocab, rows = 1003, len(FILTERS)
    logits = np.random.default_rng(0).normal(0, 3, (rows, vocab)).astype(np.float32)
    common = {"seed": 0, "top_logprobs": 20, "logprobs_mode": "processed_logprobs"}
    state = make_state(
        [SamplingParams(**each, **common) for each in FILTERS], [range(0, vocab, 2)] * rows, vocab
    )
    state = state._replace(
        counts=np.arange(state.counts.size, dtype=np.int32).reshape(rows, -1) % 5
    )
    grammar = np.full((rows, grammar_word_count(vocab)), ALL_ONES, np.int32)
    inputs = logits, state, grammar, np.arange(rows, dtype=np.int32)
    native, plain = (
        jax.device_get(jax.jit(choose, static_argnums=4)(*inputs, kernels))
        for kernels in (SAMPLER_KERNELS, XLA_KERNELS)
    )
    possible = np.isfinite(plain.top_logprobs)
    if (native.tokens != plain.tokens).any() or (native.top_ids != plain.top_ids)[possible].any():
        return np.inf
    found, expected = (np.exp(np.c_[s.logprobs, s.top_logprobs]) for s in (native, plain))
    return float(np.nan_to_num(np.abs(found - expected).max() / 1e-4, nan=np.inf))
