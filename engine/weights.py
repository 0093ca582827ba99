"""Fills an abstract decoder with weights, one tensor at a time."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from .errors import StartupError, first_line
from .models.architecture import Architecture, Source
from .models.decoder import Decoder

logger = logging.getLogger(__name__)

Fill = Callable[[str, jax.ShapeDtypeStruct], Any]  # from a parameter's dotted path and shape


def abstract_decoder(arch: Architecture, dtype: str) -> Decoder:
    return nnx.eval_shape(lambda: Decoder(arch, jnp.dtype(dtype)))


def size_in_bytes(model: Decoder) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(nnx.state(model)))


def _parameters(model: Decoder) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(model)))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def fill_decoder(model: Decoder, fill: Fill, device: Any) -> Decoder:
    graph, state = nnx.split(model)
    structure = jax.tree.structure(nnx.to_pure_dict(state))
    progress = tqdm(_parameters(model).items(), desc="Loading weights", disable=None, leave=False)
    arrays = [jax.device_put(fill(path, like), device) for path, like in progress]
    nnx.replace_by_pure_dict(state, structure.unflatten(arrays))
    return nnx.merge(graph, state)


def random_weights() -> Fill:
    """The same on every run, and scaled so that activations stay near 1."""
    seeds = iter(range(2**31))

    def fill(path: str, like: jax.ShapeDtypeStruct) -> Any:
        if len(like.shape) == 1:
            return np.full(like.shape, path.endswith("scale"), like.dtype)
        return _random_matrix(next(seeds), like.shape, like.dtype)

    return fill


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_matrix(seed: int, shape: tuple[int, int], dtype: Any) -> jax.Array:
    bound = (3 / shape[1]) ** 0.5
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -bound, bound).astype(dtype)


def checkpoint_weights(files: list[Path], sources: dict[str, list[Source]], model: Decoder) -> Fill:
    homes = {}
    for file in files:
        with _opened(file) as tensors:
            homes |= dict.fromkeys(tensors.keys(), file)

    def read(source: Source) -> np.ndarray:
        if source.name not in homes:
            raise StartupError(f"the checkpoint has no tensor {source.name}")
        # Opened for each tensor, so that the file's mapped pages do not pile up in memory.
        with _opened(homes[source.name]) as tensors:
            stored = tensors.get_slice(source.name)
            if (kind := stored.get_dtype()) not in ("F32", "F16", "BF16"):
                raise StartupError(f"the tensor {source.name} is {kind}, which is not supported")
            if (shape := tuple(stored.get_shape())) != source.shape:
                raise StartupError(
                    f"the tensor {source.name} has shape {shape}; the config says {source.shape}"
                )
            return tensors.get_tensor(source.name)

    used = {source.name for path in _parameters(model) for source in sources[path]}
    unused = {name for name in homes.keys() - used if not name.endswith("inv_freq")}
    (head,), (embedding,) = sources["ends.head"], sources["ends.embedding"]
    if head.name in unused and not np.array_equal(read(head), read(embedding)):
        raise StartupError(
            f"config.json ties {head.name} to the embeddings, but the checkpoint's differs from "
            "them; set tie_word_embeddings to false"
        )
    if unused := sorted(unused - {head.name}):
        logger.warning("config.json has no use for %d tensors, such as %s", len(unused), unused[0])

    def fill(path: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        parts = [read(source) for source in sources[path]]
        return np.concatenate(parts, dtype=like.dtype, casting="unsafe")

    return fill


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {file}: {first_line(error)}") from None
