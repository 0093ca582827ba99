"""The Gated DeltaNet kernel of delta_rule.h."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ....sampling.shapes import Array
from .call import call, floats

if TYPE_CHECKING:
    from ...attention.cache import RecurrentCache
    from ...attention.delta_rule.backend import DeltaShape, DeltaWeights


@dataclass(frozen=True)
class NativeDeltaRule:
    """Implements `DeltaRule`. The state is written in place."""

    shape: "DeltaShape"

    def __call__(
        self, qkvz: Array, ba: Array, weights: "DeltaWeights", cache: "RecurrentCache"
    ) -> tuple[Array, "RecurrentCache"]:
        shape, batch, tokens = self.shape, cache.batch, len(qkvz)
        keys = floats(shape.key_heads, tokens, shape.key_size)
        scratch = keys, keys, floats(shape.value_heads, tokens, shape.value_size)
        stored = [floats(*array.shape) for array in cache.arrays]
        windows, matrices, out, *_ = call(
            "gated_delta_rule",
            (*stored, floats(tokens, shape.value_heads * shape.value_size), *scratch),
            *(qkvz, ba, weights.convolution, weights.log_rate, weights.time_bias, weights.norm),
            *(batch.row_count, batch.query_starts, batch.read_entries, batch.write_entries),
            *cache.arrays,
            aliases={10: 0, 11: 1},
            options=(weights.eps,),
        )
        return out, cache._replace(arrays=(windows, matrices))
