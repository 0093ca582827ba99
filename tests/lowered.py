"""What can be checked of a config's TPU programs without libtpu: that JAX lowers them.

That runs Pallas's own checks of the kernel, but not the compiler's. CPU devices stand in for the
chips, so it runs in a process of its own. By hand: python -m tests.lowered CONFIG...
"""

import sys

import jax
from jax._src.pallas.mosaic import tpu_info  # noqa: TID251  # nothing public can name the chip

from tokenloom.engine.config import EngineConfig
from tokenloom.engine.tools.plan.offline import layout_for, trace_step
from tokenloom.engine.tools.plan.targets import Target
from tokenloom.server.cli.config_file import read_config


class StandIn(Target):
    def devices(self):
        return jax.devices()[: self.size // self.chip.cores_per_device]


def lower_for_tpu(name):
    settings = read_config(name)
    target = StandIn.named(settings.pop("slice"))
    chip = tpu_info.ChipVersion(target.family.removeprefix("tpu"))
    tpu_info.registry["cpu"] = lambda: tpu_info.get_tpu_info_for_chip(chip, 1)
    jax.clear_caches()  # of the last config's chip
    config = EngineConfig(**settings, load_format="dummy")
    layout = layout_for(config, target)
    step = trace_step(layout)

    def text(program):
        return program.lower(lowering_platforms=("tpu",)).as_text()

    for program in step.prepare_inputs, step.sample, step.score_prompt:
        assert "stablehlo.sort" not in text(program)
    for program in set(step.layers):
        lowered = text(program)
        assert "tpu_custom_call" in lowered
        assert ("ragged_dot" in lowered) == bool(layout.arch.moe)
    assert layout.mesh.size == len(target.devices())
    assert layout.limits.max_model_len == config.max_model_len
    print(name)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 16)
    for config in sys.argv[1:]:
        lower_for_tpu(config)
