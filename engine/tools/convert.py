"""Writes a model as a self-contained Orbax checkpoint."""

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
from ..loader.manifest import MANIFEST, WEIGHTS, Manifest
from ..loader.orbax import write_block
from ..models.tensors import SCALE, WeightGroup, specs, weight_groups
from ..tokenizer.tokenizer import Tokenizer
from .destination import Destination, is_copied, list_entries

logger = logging.getLogger(__name__)

_quantise = jax.jit(quantize_weights)


def convert(config: EngineConfig, out: str, *, overwrite: bool) -> None:
    """With `dtype="auto"` each tensor keeps its own, so nothing is lost. Raises `StartupError`."""
    find_devices()
    source = Checkpoint(config)
    # What could not be served is refused before OUT is touched, and a bad OUT before the download.
    Tokenizer.load(source.folder, None)
    source.end_token_ids()
    destination = Destination(out, source.files.root, overwrite=overwrite)
    read, arch = source.reader(), source.arch
    manifest = Manifest(source.dtype, source.quantization)
    with destination.writing() as folder:
        for block in tqdm(weight_groups(arch), desc="Converting", disable=None, leave=False):
            write_block(folder / WEIGHTS, block, _as_stored(read, block, arch, manifest))
        for name in filter(is_copied, list_entries(source.folder)):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes((source.folder / name).read_bytes())
        (folder / MANIFEST).write_text(manifest.to_json())
    logger.info("Wrote %s", out)


def _as_stored(
    read: Reader, block: WeightGroup, arch: Architecture, manifest: Manifest
) -> dict[str, np.ndarray]:
    """Each tensor is narrowed as it arrives, so the block is never whole in its wider dtype."""
    described, stored = specs(arch, block.kind, bool(manifest.quantization)), {}
    for name, tensor in read(block):
        if not described[name].is_large or tensor.dtype == np.int8:
            stored[name] = tensor
        elif manifest.quantization:
            scale = name.removesuffix(".weight") + SCALE
            stored[name], stored[scale] = jax.device_get(_quantise(tensor))
        else:
            stored[name] = np.asarray(tensor, manifest.dtype)
        del tensor  # or it would be held while the next is read
    return stored
