"""One device's bytes, by use: as the compiler counts them, or else estimated from shapes."""

from typing import Any

import jax

from ...runner.executor import empty_page_tables, initial_head_outputs, initial_state
from ...runner.layout import ModelLayout, count_bytes, shard_shapes
from ...runner.memory import forward_temporaries, sampler_temporaries
from ...runner.programs import Programs
from .offline import Step


def compiled_footprint(layout: ModelLayout, step: Step[jax.stages.Compiled]) -> dict[str, int]:
    """Arguments stay resident, while programs share scratch space."""
    programs = {step.prepare_inputs, *step.layers, step.sample, step.score_prompt, *step.drafter}
    sizes: dict[Any, Any] = {program: program.memory_analysis() for program in programs}
    passed = sum(sizes[program].alias_size_in_bytes for program in step.layers)
    # Every group of layers is also passed the hidden states, which exist only once.
    hidden = sum(sizes[p].output_size_in_bytes for p in step.layers) - passed
    # So does a buffer of the cache that several groups are passed.
    buffers = layout.buffers
    uses = [buffers[index] for group in Programs(layout).layer_groups for index in group.buffers]
    cache = passed * count_bytes(buffers) // count_bytes(uses)
    resident = sum(sizes[p].argument_size_in_bytes for p in (*step.layers, step.sample)) - hidden
    resident -= passed - cache
    if not layout.arch.tied_embeddings:  # the sampler is not passed the embeddings
        resident += sizes[step.prepare_inputs].argument_size_in_bytes
    scratch = max(
        each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
        for each in sizes.values()
    )
    code = sum(each.generated_code_size_in_bytes for each in sizes.values())
    weights = layout.shapes.bytes_per_device
    own = {
        "weights": weights,
        "cache": cache,
        "other": resident - weights - cache + code * len(layout.limits.token_buckets),
        "temporaries": scratch,
    }
    return _with_drafter(layout, own)


def estimated_footprint(layout: ModelLayout) -> dict[str, int]:
    """It lacks what only a compiler knows: the programs' code, and the padding of arrays."""
    arch, limits, devices = layout.arch, layout.limits, layout.mesh.size
    state = jax.eval_shape(lambda: (initial_state(layout), empty_page_tables(layout)))
    hidden = 4 * limits.token_buckets[-1] * arch.hidden_size
    prompt_logits = 4 * arch.vocab_size * limits.prompt_logprobs_rows // devices
    drafter = layout.head or layout.draft
    models = [arch, drafter.arch] if drafter else [arch]
    own = {
        "weights": layout.shapes.bytes_per_device,
        "cache": layout.cache_bytes_per_device,
        "other": hidden + count_bytes(state),
        "temporaries": max(
            *(forward_temporaries(each, limits.token_buckets[-1], devices) for each in models),
            sampler_temporaries(arch, limits.row_buckets[-1], devices),
            prompt_logits if devices == 1 else 2 * prompt_logits,  # the all-to-all copies them
        ),
    }
    return _with_drafter(layout, own)


def _with_drafter(layout: ModelLayout, own: dict[str, int]) -> dict[str, int]:
    """Adds the arrays that a draft model or a head keeps. They are counted by their shapes."""
    tokens, cache = layout.limits.token_buckets[-1], own["cache"]
    if draft := layout.draft:
        weights, pages = draft.shapes.bytes_per_device, draft.cache_bytes_per_device
        other = 4 * tokens * draft.arch.hidden_size + count_bytes(empty_page_tables(draft))
    elif head := layout.head:
        (state,) = head.arch.states(layout.mesh.size)
        page = count_bytes(shard_shapes(state, 1, layout.backend, layout.numerics))
        weights = head.shapes.bytes_per_device
        pages = page * layout.cache_tokens // layout.limits.page_size
        cache -= pages  # a head is one more layer in the model's cache
        tapped_and_features = len(head.taps) * layout.arch.hidden_size + head.arch.hidden_size
        other = 4 * tokens * tapped_and_features + initial_head_outputs(layout).nbytes
    else:
        return own
    return {
        "weights": own["weights"],
        "cache": cache,
        "drafter_weights": weights,
        "drafter_cache": pages,
        "other": own["other"] + other,
        "temporaries": own["temporaries"],
    }
