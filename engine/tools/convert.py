"""Writes a model as a self-contained Orbax checkpoint."""

import json
import logging
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from ..architecture import Architecture
from ..config import EngineConfig
from ..distributed.devices import find_devices
from ..loader.assemble import Reader
from ..loader.checkpoint import Checkpoint
from ..loader.config_files import read_json
from ..loader.heads.mtp import find_mtp
from ..loader.manifest import MANIFEST, WEIGHTS, Manifest
from ..loader.orbax import write_group
from ..loader.quantization.methods import list_methods
from ..models.tensors import (
    WeightGroup,
    count_stored_bytes,
    count_weights,
    methods_of,
    parts,
    weight_groups,
)
from ..tokenizer.tokenizer import Tokenizer
from .destination import ADAPTER_FILES, MODEL_FILES, Destination, is_copied, list_entries

logger = logging.getLogger(__name__)

# Orbax compresses what it writes: SmolLM2 keeps 0.80 of its size in bfloat16, and 0.92 in int8.
_COMPRESSED_SHARE = 0.7

_quantize = jax.jit(lambda method, weight: method.quantize(weight), static_argnums=0)


def convert(config: EngineConfig, out: str, *, overwrite: bool) -> None:
    """With `dtype="auto"` each tensor keeps its dtype, losing nothing. Raises `StartupError`."""
    find_devices()
    source = Checkpoint(config)
    # Refuse a model that could not be served before touching OUT, and a bad OUT before downloading.
    Tokenizer.load(source.tokenizer_folder, None)
    _ = source.adapter
    source.end_token_ids()
    destination = Destination(out, source.files.root, overwrite=overwrite)
    destination.check_room(_least_bytes(source), source)
    stated, read = source.arch, source.reader()
    arch, methods = source.arch, list_methods(source.arch)
    quantization = source.quantization if methods or source.quantization == "int8" else None
    groups: list[tuple[Reader, WeightGroup, Architecture]]
    groups = [(read, group, arch) for group in weight_groups(arch)]
    mtp_methods = None
    if (mtp := find_mtp(source)) is not None:
        groups += [(mtp.reader(), group, mtp.head.arch) for group in weight_groups(mtp.head.arch)]
        mtp_methods = list_methods(mtp.head.arch)
    manifest = Manifest(source.dtype, quantization, methods, mtp_methods)
    done, total = 0, sum(count_weights(owner, group.kind) for _, group, owner in groups)
    with destination.writing() as folder:
        for reader, group, owner in tqdm(groups, desc="Converting", disable=None, leave=False):
            tensors = _as_stored(reader, group, owner, source.dtype)
            done += count_weights(owner, group.kind)
            destination.expect(sum(tensor.nbytes for tensor in tensors.values()), done / total)
            write_group(folder / WEIGHTS, group, tensors)
            del tensors  # otherwise they stay in memory while the next group is read
        for name, file in _copied_files(source).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(file.read_bytes())
        # An older release would believe config.json, and skip the head.
        if arch.tied_embeddings != stated.tied_embeddings:
            untied = read_json(source.folder / "config.json") | {"tie_word_embeddings": False}
            (folder / "config.json").write_text(json.dumps(untied, indent=2) + "\n")
        (folder / MANIFEST).write_text(manifest.to_json())
    logger.info("Wrote %s", out)


def _copied_files(source: Checkpoint) -> dict[str, Path]:
    """An adapter is saved beside the converted base, and is not merged into it."""
    names = set(filter(is_copied, list_entries(source.tokenizer_folder)))
    folders = dict.fromkeys(names - set(ADAPTER_FILES), source.tokenizer_folder)
    folders |= dict.fromkeys(MODEL_FILES, source.folder)
    if source.adapter_files:
        folders |= dict.fromkeys(ADAPTER_FILES, source.adapter_files.folder)
    return {name: folder / name for name, folder in folders.items() if (folder / name).is_file()}


def _least_bytes(source: Checkpoint) -> int:
    """A lower bound on OUT's size, from shapes alone: float32 may hold only 16 bits' worth."""
    sizes = (count_stored_bytes(source.arch, group.kind, 2) for group in weight_groups(source.arch))
    return int(sum(sizes) * _COMPRESSED_SHARE)


def _as_stored(
    read: Reader, group: WeightGroup, arch: Architecture, dtype: str | None
) -> dict[str, np.ndarray]:
    """Cast or quantize each tensor as it is read, so the group is never held in its wider dtype."""
    declared, methods, stored = parts(arch, group.kind), methods_of(arch, group.kind), {}
    for name, tensor in read(group):
        part, module = declared[name], name.removesuffix(".weight")
        if not part.spec.is_large or tensor.dtype.name == part.dtype:
            stored[name] = tensor
        elif module in methods:
            rounded = jax.device_get(_quantize(methods[module], tensor))
            stored |= {f"{module}.{key}": each for key, each in rounded.items()}
        else:
            stored[name] = np.asarray(tensor, dtype)
        del tensor  # otherwise it stays in memory while the next is read
    return stored
