"""The kernels of sampler.h: the sampler's passes over the vocabulary."""

from jax import ShapeDtypeStruct

from ....sampling.ops.logprobs import TokenLogprobs
from ....sampling.ops.sampler import SamplerKernels
from ....sampling.params import MAX_TOP_LOGPROBS
from ....sampling.rows import Rows
from ....sampling.shapes import Array, Bool
from .call import call, floats, ints


def _penalise_and_mask(
    raw: Array, counts: Array, slots: Array, rows: Rows, permitted: Array
) -> Array:
    penalties = rows.repetition_penalty, rows.frequency_penalty, rows.presence_penalty
    arrays = raw, counts, slots, rows.prompt_mask, *penalties, permitted
    return call("penalise_and_mask", floats(*raw.shape), *arrays)


def _best(logits: Array, raw: Array) -> tuple[Array, Array, Array]:
    rows = len(logits)
    return call("best", (floats(rows), ints(rows), ShapeDtypeStruct((rows,), bool)), logits, raw)


def _filter_and_draw(
    logits: Array, peak: Array, random: Bool[Array, "rows"], rows: Rows
) -> tuple[Array, Array]:
    return call(
        "filter_and_draw",
        (ints(len(logits)), floats(len(logits))),
        *(logits, peak, random, rows.temperature, rows.top_k, rows.top_p, rows.min_p),
        *(rows.key, rows.position),
    )


def _score(logits: Array, tokens: Array) -> TokenLogprobs:
    top = len(logits), MAX_TOP_LOGPROBS
    return TokenLogprobs(*call("score", (floats(top[0]), ints(*top), floats(*top)), logits, tokens))


SAMPLER_KERNELS = SamplerKernels(_penalise_and_mask, _best, _filter_and_draw, _score)
