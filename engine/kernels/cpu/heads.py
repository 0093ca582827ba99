"""The kernel of heads.h, which prepares queries, keys and values."""

from ....sampling.shapes import Array, Float
from .call import call, floats
from .rowwise import NormWeights


def split_heads(
    qkv: Float[Array, "tokens all_heads*size"],
    num_valid: Array,
    heads: tuple[int, int],
    norms: tuple[NormWeights, NormWeights],
    cos_sin: tuple[Array, Array] | None,
    query_scale: float,
) -> tuple[Array, Array, Array]:
    """Split the fused QKV projection into queries, keys and values of [tokens, heads, size].

    `heads` and `norms` are (query, key) pairs. Queries and keys go through their RMSNorm and RoPE,
    and then the queries are scaled.
    """
    counts = *heads, heads[1]
    return call(
        "split_heads",
        tuple(floats(len(qkv), count, qkv.shape[1] // sum(counts)) for count in counts),
        *(qkv, num_valid, norms[0].weight, norms[1].weight, *(cos_sin or (None, None))),
        options=(norms[0].eps, query_scale),
    )
