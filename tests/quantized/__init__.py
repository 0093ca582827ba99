"""Quantizes tiny checkpoints with other projects' writers, and widens them with their readers.

A writer takes a checkpoint's tensors, and gives the quantized ones, the float32 weights that those
stand for, and config.json's `quantization_config`.
"""

import shutil

from safetensors.torch import load_file, save_file

from tests.tiny import edit_json


def rewrite(source, folder, writer):
    """Write `folder`/quantized, and `folder`/widened, which transformers loads as it does any."""
    tensors = {k: v for file in source.glob("*.safetensors") for k, v in load_file(file).items()}
    quantized, widened, settings = writer(tensors)
    assert widened
    kept = {name: tensor for name, tensor in tensors.items() if name not in widened}
    for name, changed in ("quantized", quantized), ("widened", widened):
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("model*"))
        whole = {key: tensor.contiguous().clone() for key, tensor in (kept | changed).items()}
        save_file(whole, folder / name / "model.safetensors", {"format": "pt"})
    edit_json(folder / "quantized/config.json", quantization_config=settings)
    return folder


def matrices(tensors, *skipped):
    """The names of the linear modules, but for those that contain one of `skipped`."""
    names = [n.removesuffix(".weight") for n, t in tensors.items() if t.ndim == 2]
    return [n for n in names if f"{n}.weight" in tensors and not any(s in n for s in skipped)]
