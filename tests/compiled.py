"""What must hold of a config's programs, as the real compiler builds them for its target.

It switches JAX to a compile-only mode, so it runs in a process of its own. By hand:
python -m tests.compiled TARGET NAME..., with the names of `settings_for`, `families`,
`speculation` or `training`.
"""

import functools
import json
import math
import re
import sys

import jax

from tests.real_shapes import FAMILIES, SPECULATION, TRAINING, settings_for, widened
from tests.thunks import check_that_nothing_waits, compile_and_find_waits, speculation_helpers
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.runner.layout import count_bytes
from tokenloom.engine.runner.precompile import Tracer
from tokenloom.engine.runner.programs import Programs
from tokenloom.engine.tools.plan.offline import compile_step, layout_for
from tokenloom.engine.tools.plan.targets import Target

MOVES = "all-gather|all-to-all|collective-permute|collective-broadcast|reduce-scatter"


def sizes_of(operations, program):
    """For each such instruction, the elements of the largest array that it gives."""
    found = re.findall(rf"= (.*?) (?:{operations})(?:-start)?\(", program.as_text())
    shapes = (re.findall(r"\w\[([\d,]*)\]", result) for result in found)
    return [max(math.prod(map(int, re.findall(r"\d+", s))) for s in each) for each in shapes]


def check_layers(layout, programs, platform, gathered=0):
    """`programs` are the compiled groups of layers of one step."""
    memory, devices = [program.memory_analysis() for program in programs], layout.mesh.size
    assert sum(each.alias_size_in_bytes for each in memory) >= layout.cache_bytes_per_device
    buffers = {math.prod(each.shape) // devices for each in jax.tree.leaves(layout.buffers)}
    for program in programs:
        assert not buffers & set(sizes_of("copy", program))
        # OLMo norms queries and keys across all heads, so it gathers those, and nothing larger.
        assert max(sizes_of(MOVES, program), default=0) <= gathered
    source = "".join(program.as_text() for program in programs)
    assert re.search(r"custom-call\(.*paged_attention", source)
    assert platform != "tpu" or re.search(r"custom-call\(.*kv_cache_write", source)


def check_family(name, target):
    """Compiles a GPU's forward pass for the fewest tokens and the most. Samplers do not differ."""
    settings = settings_for(name)
    del settings["slice"]
    layout = layout_for(EngineConfig(**settings, load_format="dummy"), Target.named(target))
    tracer, buckets = Tracer(layout, Programs(layout)), layout.limits.token_buckets
    for tokens in buckets[0], buckets[-1]:
        prepare_inputs, *layers, _ = tracer.forward(tokens)
        built = {each: compile_and_find_waits(each) for each in {prepare_inputs, *layers}}
        assert not [kind for _, kinds in built.values() for kind in kinds]
        gathered = tokens * 2 * layout.arch.hidden_size * name.startswith("olmo")
        check_layers(layout, [built[each][0] for each in layers], "gpu", gathered)
        for each in set(layers) if tokens == buckets[0] else ():
            assert not widened(each.lower().as_text())


def check_speculation(name, target):
    """Compiles a GPU's every kind of program with drafts, for the fewest tokens and the most."""
    settings = settings_for(name)
    del settings["slice"]
    layout = layout_for(EngineConfig(**settings, load_format="dummy"), Target.named(target))
    tracer, limits, devices = Tracer(layout, Programs(layout)), layout.limits, layout.mesh.size

    @functools.cache
    def built(program):
        compiled, waits = compile_and_find_waits(program)
        assert not waits, (program.fun_name, waits)
        return compiled

    for tokens in limits.token_buckets[0], limits.token_buckets[-1]:
        _, *layers, _ = map(built, tracer.forward(tokens))
        drafter = [*map(built, tracer.drafter_forward(tokens))]
        if layout.draft:
            check_layers(layout.draft, drafter[1:-1], "gpu")
        if layout.head:  # it has a share of the cache, and may gather its merged features
            check_layers(layout, layers + drafter, "gpu", tokens * layout.head.arch.hidden_size)
            assert drafter[0].memory_analysis().alias_size_in_bytes >= head_cache_bytes(layout)
        else:
            check_layers(layout, layers, "gpu")
    for program in speculation_helpers(tracer):
        built(program)

    draws = [(tracer.sample, limits.row_buckets[0]), (tracer.sample, limits.row_buckets[-1])]
    if layout.head or layout.draft:
        draws.append((tracer.propose, limits.slot_buckets[-1]))
    vocab, counts = layout.arch.vocab_size, tracer._state.counts
    for trace, rows in draws:
        program = built(trace(rows))
        assert max(sizes_of("sort", program), default=0) < vocab * rows // devices / 32
        assert max(sizes_of(MOVES, program), default=0) < 1.1 * vocab * rows / devices  # logits
        assert math.prod(counts.shape) not in sizes_of("copy", program)  # the penalties' counts


def check_training(name, target):
    """Compiles a GPU's step with adapters, or batch invariance, or both."""
    settings = settings_for(name)
    del settings["slice"]
    layout = layout_for(EngineConfig(**settings, load_format="dummy"), Target.named(target))
    tracer, limits = Tracer(layout, Programs(layout)), layout.limits
    forward = [each for index in (0, -1) for each in tracer.forward(limits.token_buckets[index])]
    for program in {*forward, tracer.sample(limits.row_buckets[-1]), tracer.score_prompt()}:
        compiled, waits = compile_and_find_waits(program)
        assert not waits, (program.fun_name, waits)
        if layout.numerics.batch_invariant:  # no sum is left to cuBLAS
            assert not re.search(r'custom_call_target="__cublas', compiled.as_text())


def head_cache_bytes(layout):
    return count_bytes(layout.buffers[layout.cache.places[-1].buffer]) // layout.mesh.size


def check_two_layers(name, target=None):
    settings = settings_for(name)
    target, _ = Target.named(target or settings["slice"]), settings.pop("slice")
    target = target.of_a_replica(settings.pop("data_parallel_size", 1), None)
    cut = {"num_hidden_layers": 2, "sliding_window_pattern": 2, "full_attention_interval": 2}
    settings["architecture"] = json.dumps(json.loads(settings["architecture"]) | cut)
    layout = layout_for(EngineConfig(**settings, load_format="dummy"), target)
    step, devices = compile_step(layout), layout.mesh.size
    assert devices == len(target.devices())

    check_layers(layout, step.layers, target.platform)
    assert sum(len(sizes_of("all-reduce", program)) for program in step.layers) == 4 * (devices > 1)
    memory = [program.memory_analysis() for program in step.layers]
    assert max(each.temp_size_in_bytes for each in memory) < layout.cache_bytes_per_device / 4
    assert not sizes_of(MOVES, step.prepare_inputs)
    if target.platform == "gpu":
        check_that_nothing_waits(layout)

    vocab, limits = layout.arch.vocab_size, layout.limits
    for program, rows in (
        (step.sample, limits.row_buckets[-1]),
        (step.score_prompt, limits.prompt_logprobs_rows),
    ):
        assert max(sizes_of("sort", program), default=0) < vocab * rows // devices / 32
        assert max(sizes_of(MOVES, program), default=0) < 1.1 * vocab * rows / devices  # logits
        assert max(sizes_of("all-gather|all-reduce", program), default=0) <= 20 * rows


if __name__ == "__main__":
    checks = dict.fromkeys(FAMILIES, check_family) | dict.fromkeys(SPECULATION, check_speculation)
    checks |= dict.fromkeys(TRAINING, check_training)
    groups = {"families": FAMILIES, "speculation": SPECULATION, "training": TRAINING}
    for config in groups.get(sys.argv[2], sys.argv[2:]):
        checks.get(config, check_two_layers)(config, sys.argv[1])
        print(f"{config} compiles for {sys.argv[1]}", flush=True)
