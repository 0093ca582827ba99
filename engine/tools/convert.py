"""Writes a model as a self-contained Orbax checkpoint."""

import json
import logging

import jax
import numpy as np
from tqdm import tqdm

from ..architecture import Architecture
from ..config import EngineConfig
from ..distributed.devices import find_devices
from ..layers.quantization import quantize_weights
from ..loader.assemble import Reader
from ..loader.checkpoint import Checkpoint
from ..loader.config_files import read_json
from ..loader.manifest import MANIFEST, WEIGHTS, Manifest
from ..loader.orbax import write_group
from ..models.tensors import SCALE, WeightGroup, specs, weight_groups
from ..tokenizer.tokenizer import Tokenizer
from .destination import Destination, is_copied, list_entries

logger = logging.getLogger(__name__)

_quantize = jax.jit(quantize_weights)


def convert(config: EngineConfig, out: str, *, overwrite: bool) -> None:
    """With `dtype="auto"` each tensor keeps its dtype, losing nothing. Raises `StartupError`."""
    find_devices()
    source = Checkpoint(config)
    # Refuse a model that could not be served before touching OUT, and a bad OUT before downloading.
    Tokenizer.load(source.folder, None)
    source.end_token_ids()
    destination = Destination(out, source.files.root, overwrite=overwrite)
    stated, read = source.arch, source.reader()
    arch = read.arch
    manifest = Manifest(source.dtype, source.quantization)
    with destination.writing() as folder:
        for group in tqdm(weight_groups(arch), desc="Converting", disable=None, leave=False):
            write_group(folder / WEIGHTS, group, _as_stored(read, group, arch, manifest))
        for name in filter(is_copied, list_entries(source.folder)):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes((source.folder / name).read_bytes())
        if arch != stated:  # an older release would believe config.json, and skip the head
            untied = read_json(source.folder / "config.json") | {"tie_word_embeddings": False}
            (folder / "config.json").write_text(json.dumps(untied, indent=2) + "\n")
        (folder / MANIFEST).write_text(manifest.to_json())
    logger.info("Wrote %s", out)


def _as_stored(
    read: Reader, group: WeightGroup, arch: Architecture, manifest: Manifest
) -> dict[str, np.ndarray]:
    """Cast or quantize each tensor as it is read, so the group is never held in its wider dtype."""
    tensor_specs, stored = specs(arch, group.kind, bool(manifest.quantization)), {}
    for name, tensor in read(group):
        if not tensor_specs[name].is_large or tensor.dtype == np.int8:
            stored[name] = tensor
        elif manifest.quantization:
            scale = name.removesuffix(".weight") + SCALE
            stored[name], stored[scale] = jax.device_get(_quantize(tensor))
        else:
            stored[name] = np.asarray(tensor, manifest.dtype)
        del tensor  # otherwise it stays in memory while the next is read
    return stored
