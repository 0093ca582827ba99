"""The kernels of heads.h, which run just before and just after attention."""

from collections.abc import Sequence

from ....sampling.shapes import Array, Float
from .call import call, floats
from .rowwise import NormWeights


def split_heads(
    qkv: Float[Array, "tokens columns"],
    num_valid: Array,
    shape: tuple[int, int, int],
    norms: Sequence[NormWeights],
    cos_sin: tuple[Array, Array] | None,
    query_scale: float,
    keys_as_values: bool = False,
) -> tuple[Array, Array, Array]:
    """Split the leading columns of `qkv` into queries, keys and values of [tokens, heads, size].

    `shape` is (heads, KV heads, size). Each of the three goes through its RMSNorm, queries and keys
    through RoPE, and then the queries are scaled. With `keys_as_values`, the values are made from
    the keys' columns.
    """
    heads, kv_heads, size = shape
    return call(
        "split_heads",
        tuple(floats(len(qkv), count, size) for count in (heads, kv_heads, kv_heads)),
        *(qkv, num_valid, *(norm.weight for norm in norms), *(cos_sin or (None, None))),
        options=(max(norm.eps for norm in norms), query_scale, keys_as_values),
    )


def gate_heads(
    x: Float[Array, "tokens size"], projected: Float[Array, "tokens columns"], num_valid: Array
) -> Float[Array, "tokens size"]:
    """Multiply `x` by the sigmoid of the last `size` columns of `projected`."""
    return call("gate_heads", floats(*x.shape), x, projected, num_valid)
