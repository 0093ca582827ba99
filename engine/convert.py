"""Writes a model as a self-contained Orbax checkpoint."""

import functools
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from tqdm import tqdm

from .config import EngineConfig
from .device import find_devices
from .errors import StartupError, first_line
from .models.architecture import Architecture, LayerKind
from .models.int8 import quantise_block
from .models.tensors import blocks, specs
from .source import ModelSource, is_small_file, is_url
from .tokenizer import Tokenizer
from .weights.manifest import MANIFEST, UNFINISHED, WEIGHTS, Manifest
from .weights.orbax import write_block

logger = logging.getLogger(__name__)


def convert(config: EngineConfig, out: str, *, overwrite: bool) -> None:
    """With `dtype="auto"` each tensor keeps its own, so nothing is lost. Raises `StartupError`."""
    find_devices()
    source = ModelSource(config)
    Tokenizer.load(source.folder, None)  # what could not be served is refused now
    source.end_token_ids()
    manifest = Manifest(source.dtype, source.quantization)
    with _writing(out, overwrite) as folder:
        read, arch = source.reader(), source.arch
        for block in tqdm(blocks(arch), desc="Converting", disable=None, leave=False):
            tensors = dict(read(block))
            if manifest.quantization:
                tensors = jax.device_get(_quantise(tensors, arch, block.kind))
            elif manifest.dtype:
                for name, spec in specs(arch, block.kind).items():
                    if spec.is_large:
                        tensors[name] = np.asarray(tensors[name], manifest.dtype)
            write_block(folder / WEIGHTS, block, tensors)
        for file in sorted(source.folder.glob("*")) + sorted(source.folder.glob("*/*")):
            name = file.relative_to(source.folder).as_posix()
            if is_small_file(name) and "safetensors" not in name and name != MANIFEST:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(file.read_bytes())
        (folder / MANIFEST).write_text(manifest.to_json())
    logger.info("Wrote %s", out)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantise(tensors: dict[str, Any], arch: Architecture, kind: LayerKind | None) -> Any:
    return quantise_block(tensors, specs(arch, kind))


@contextmanager
def _writing(out: str, overwrite: bool) -> Iterator[Any]:
    """A folder that counts as a checkpoint only once the caller has finished with it."""
    try:
        target = epath.Path(out if is_url(out) else os.path.realpath(os.path.expanduser(out)))
        _check_target(target, overwrite)
        if (target / MANIFEST).exists() and not is_url(out):
            with _replacing(Path(target)) as folder, _marked_unfinished(epath.Path(folder)):
                yield epath.Path(folder)
        else:
            with _marked_unfinished(target):
                yield target
    except (OSError, ImportError, NotImplementedError, ValueError) as error:
        raise StartupError(f"cannot write {out}: {first_line(error)}") from None


def _check_target(target: Any, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not target.is_dir() or not any((target / name).exists() for name in (MANIFEST, UNFINISHED)):
        raise StartupError(f"{target} exists and is not a converted checkpoint; choose another OUT")
    if not overwrite:
        raise StartupError(f"{target} exists; pass --overwrite to replace it")


@contextmanager
def _marked_unfinished(folder: Any) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / UNFINISHED).write_text("`tokenloom convert` has not finished this folder.\n")
    if (folder / WEIGHTS).exists():
        (folder / WEIGHTS).rmtree()
    for file in folder.iterdir():
        if is_small_file(file.name):  # an earlier model's files would mix with this one's
            file.unlink()
    yield
    (folder / UNFINISHED).unlink()


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """The old checkpoint stays whole until the new one is. A bucket cannot rename, so not there."""
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        yield Path(scratch, "new")
        target.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(target)
