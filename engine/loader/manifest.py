"""The file that marks a folder as a converted checkpoint, and says how to read it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import StartupError

MANIFEST = "tokenloom.json"
UNFINISHED = "tokenloom.unfinished"  # a convert writes this first, and removes it last
WEIGHTS = "weights"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    dtype: str | None  # the dtype that `--dtype auto` means; `None` lets the platform decide
    quantization: str | None

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def from_json(cls, content: dict[str, Any], origin: str) -> "Manifest":
        version = content.get("format")
        if type(version) is int and version > FORMAT:
            raise StartupError(
                f"{origin} has format {version}, and this release reads up to format {FORMAT}; "
                "upgrade tokenloom, or convert the model again"
            )
        allowed = {
            "format": (FORMAT,),
            "dtype": (None, "float32", "bfloat16"),
            "quantization": (None, "int8"),
        }
        for key, values in allowed.items():
            if content.get(key) not in values:
                raise StartupError(f"{origin}: {key} cannot be {content.get(key)!r}")
        return cls(content.get("dtype"), content.get("quantization"))
