"""Reports whether a model fits: the compiler's memory figures, and the decode roofline."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

import jax

from ...config import EngineConfig
from ...distributed.devices import is_out_of_memory
from ...errors import StartupError, first_line
from ...runner.layout import ModelLayout
from ...runner.memory import DoesNotFitError, gigabytes, set_gpu_share
from ..roofline import decode_bytes
from .offline import Step, compile_step, layout_for
from .targets import Target

logger = logging.getLogger(__name__)

CEILING_CONTEXT = 1024
_REMEDY = "lower --kv-cache-tokens, --max-num-batched-tokens or --max-num-seqs"


@dataclass
class Plan:
    model: str
    target: str
    problem: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    bytes_per_device: dict[str, int] = field(default_factory=dict)
    cache_tokens: int | None = None
    decode_ceiling: list[dict[str, int]] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return {"fits": self.problem is None, **asdict(self)}

    def as_text(self) -> str:
        lines = [f"{self.model} on {self.target}: {'does not fit' if self.problem else 'fits'}"]
        lines += [f"  {name:24}{value}" for name, value in self.settings.items()]
        if self.bytes_per_device:
            lines.append("Memory of each device (compiled, not run)")
            lines += [f"  {k:24}{gigabytes(v):>9}" for k, v in self.bytes_per_device.items()]
            lines.append(f"The cache holds {self.cache_tokens:,} tokens.")
            lines.append("Decode ceiling, from memory bandwidth alone; real speed is lower")
        lines += [
            "  {rows:>4} x {context:,} tokens: {tokens_per_second:,} tokens a second".format(**each)
            for each in self.decode_ceiling
        ]
        return "\n".join(lines)


def make_plan(config: EngineConfig, target_name: str) -> Plan:
    set_gpu_share(config)
    target, plan = Target.named(target_name), Plan(config.model, target_name)
    try:
        layout = layout_for(config, target)
        logger.info("Compiling for %s, which takes a minute or so", target_name)
        memory = _memory(layout, compile_step(layout), target.memory)
    except DoesNotFitError as error:
        plan.problem = str(error)
        return plan
    except jax.errors.JaxRuntimeError as error:
        reason = first_line(error)[:300]
        if not is_out_of_memory(error):
            raise StartupError(f"the compiler failed: {reason}") from None
        plan.problem = f"the compiler ran out of memory; {_REMEDY} ({reason})"
        return plan

    limits = layout.limits
    plan.bytes_per_device, plan.cache_tokens = memory, limits.num_pages * limits.page_size
    plan.settings = {
        "tensor_parallel_size": layout.mesh.size,
        "dtype": layout.numerics.dtype,
        "quantization": "int8" if layout.numerics.int8 else None,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "block_size": limits.page_size,
    }
    context = min(CEILING_CONTEXT, limits.max_model_len)
    for rows in sorted({1, min(limits.max_num_seqs, plan.cache_tokens // context)}):
        rate = int(rows * target.chip.bandwidth / decode_bytes(layout, rows, context))
        plan.decode_ceiling.append({"rows": rows, "context": context, "tokens_per_second": rate})
    if memory["headroom"] < 0:
        plan.problem = f"each device is {gigabytes(-memory['headroom'])} short; {_REMEDY}"
    elif limits.max_model_len < (config.max_model_len or 0):
        plan.problem = (
            f"the cache holds {plan.cache_tokens:,} tokens, less than one request of "
            "--max-model-len; lower that, or try --quantization int8 or a larger slice"
        )
    return plan


def _memory(layout: ModelLayout, step: Step[jax.stages.Compiled], total: int) -> dict[str, int]:
    """One device's bytes, by use. Arguments stay resident, while programs share scratch space."""
    programs = {step.prepare_inputs, *step.layers, step.sample, step.score_prompt}
    sizes: dict[Any, Any] = {program: program.memory_analysis() for program in programs}
    cache = sum(sizes[program].alias_size_in_bytes for program in step.layers)
    # Every group of layers is also passed the hidden states, which exist only once.
    hidden = sum(sizes[p].output_size_in_bytes for p in step.layers) - cache
    resident = sum(sizes[p].argument_size_in_bytes for p in (*step.layers, step.sample)) - hidden
    if not layout.arch.tied_embeddings:  # the sampler is not passed the embeddings
        resident += sizes[step.prepare_inputs].argument_size_in_bytes
    scratch = max(
        each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
        for each in sizes.values()
    )
    code = sum(each.generated_code_size_in_bytes for each in sizes.values())
    weights = layout.shapes.bytes_per_device
    memory = {
        "weights": weights,
        "cache": cache,
        "other": resident - weights - cache + code * len(layout.limits.token_buckets),
        "temporaries": scratch,
    }
    return memory | {"headroom": total - sum(memory.values()), "total": total}
