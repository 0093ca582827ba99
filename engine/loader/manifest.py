"""The file that marks a folder as a converted checkpoint, and says how to read it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import StartupError

MANIFEST = "tokenloom.json"
UNFINISHED = "tokenloom.unfinished"  # a convert writes this first, and removes it last
WEIGHTS = "weights"
FORMAT = 2  # format 2 added `methods`; a checkpoint that has none is written as format 1
_STORED_QUANTIZATIONS = "fp8", "compressed-tensors", "mxfp4", "awq", "gptq"


@dataclass(frozen=True)
class Manifest:
    dtype: str | None  # the dtype that `--dtype auto` means; `None` lets the platform decide
    quantization: str | None
    methods: Sequence[Any] = ()  # of a quantized source's modules; see quantization/methods.py
    # Those of the MTP head, or `None` if no head is stored. Releases that know none pass it over.
    mtp_methods: Sequence[Any] | None = None

    def to_json(self) -> str:
        content = {"format": 1, "dtype": self.dtype, "quantization": self.quantization}
        if self.methods:
            content |= {"format": FORMAT, "methods": self.methods}
        if self.mtp_methods is not None:
            content["mtp_methods"] = self.mtp_methods
        return json.dumps(content, indent=2) + "\n"

    @classmethod
    def from_json(cls, content: dict[str, Any], origin: str) -> "Manifest":
        version = content.get("format")
        if type(version) is int and version > FORMAT:
            raise StartupError(
                f"{origin} has format {version}, and this release reads up to format {FORMAT}; "
                "upgrade tokenloom, or convert the model again"
            )
        allowed = {
            "format": (1, 2),
            "dtype": (None, "float32", "bfloat16"),
            "quantization": _STORED_QUANTIZATIONS if version == 2 else (None, "int8"),
        }
        for key, values in allowed.items():
            if content.get(key) not in values:
                raise StartupError(f"{origin}: {key} cannot be {content.get(key)!r}")
        methods = content.get("methods", ()) if version == 2 else ()
        dtype, quantization = content.get("dtype"), content.get("quantization")
        return cls(dtype, quantization, methods, content.get("mtp_methods"))
