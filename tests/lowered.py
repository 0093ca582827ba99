"""What can be checked of a config's TPU programs without libtpu: that JAX lowers them.

That runs Pallas's own checks of the kernel, but not the compiler's. CPU devices stand in for the
chips, so it runs in a process of its own. `settings_for` explains the names.
By hand: python -m tests.lowered NAME...
"""

import re
import sys

import jax

from tests.real_shapes import layers_for_few_tokens, settings_for, widened
from tests.thunks import speculation_helpers
from tests.tpu_interpreter import standing_in_for
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.runner.precompile import Tracer
from tokenloom.engine.runner.programs import Programs
from tokenloom.engine.tools.plan.offline import layout_for, trace_step
from tokenloom.engine.tools.plan.targets import Target


class StandIn(Target):
    def devices(self):
        return jax.devices()[: self.device_count]


def lower_for_tpu(name):
    settings = settings_for(name)
    target = StandIn.named(settings.pop("slice"))
    target = target.of_a_replica(settings.pop("data_parallel_size", 1), None)
    config = EngineConfig(**settings, load_format="dummy")
    with standing_in_for(target.family.removeprefix("tpu")):
        layout = layout_for(config, target)
        step = trace_step(layout)
        for program in step.prepare_inputs, step.sample, step.score_prompt:
            assert "stablehlo.sort" not in text(program)
        # The kernels' blocks differ for few tokens.
        few = layers_for_few_tokens(layout)
        lowered = {program: text(program) for program in {*step.layers, *few}}
        if layout.limits.max_drafts:
            lower_drafter(layout)
    for program, source in lowered.items():
        writes = [line for line in source.splitlines() if '= "kv_cache_write"' in line]
        assert all("output_operand_aliases" in line for line in writes)  # in place
        donated = re.findall(r"tf\.aliasing_output|jax\.buffer_donor", source)
        assert len(donated) == len(jax.tree.leaves(program.out_info[1]))  # all of its cache
        # `--quantization int8` leaves it to the compiler to fuse the widening into the product.
        is_exempt = layout.numerics.int8 or config.batch_invariant  # which has no small step
        assert program not in few or is_exempt or not widened(source)
    for programs in step.layers, few:
        source = "".join(map(lowered.get, set(programs)))
        kernels = set(re.findall(r'kernel_name = "(\w+)"', source))
        assert "kv_cache_write" in kernels
        assert kernels & {"ragged_paged_attention_kernel", "paged_attention"}
        prequantized = "quantization_config" in settings["architecture"]
        assert any("quantized" in kernel for kernel in kernels) == prequantized
        assert "ragged_paged_attention_kernel" not in kernels or not config.batch_invariant
        assert prequantized or ("ragged_dot_tiling" in source) == bool(layout.arch.moe)
    assert layout.mesh.size == len(target.devices())
    assert layout.limits.max_model_len == config.max_model_len
    print(name)


def lower_drafter(layout):
    """The rest of speculation. `Step.sample` was the verifier."""
    tracer, limits = Tracer(layout, Programs(layout)), layout.limits
    small = [*speculation_helpers(tracer)]
    if layout.head or layout.draft:
        tokens = limits.token_buckets[0]
        small += [tracer.forward(tokens)[-1], tracer.propose(limits.slot_buckets[0])]
        source = "".join(map(text, set(tracer.drafter_forward(tokens))))
        writes = [line for line in source.splitlines() if '= "kv_cache_write"' in line]
        assert writes
        assert all("output_operand_aliases" in line for line in writes)
        assert re.search(r'kernel_name = "\w*paged_attention', source)
    for program in small:
        assert "stablehlo.sort" not in text(program)


def text(program):
    return program.lower(lowering_platforms=("tpu",)).as_text()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 16)
    for config in sys.argv[1:]:
        lower_for_tpu(config)
