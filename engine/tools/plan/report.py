"""Reports whether a model fits: its memory, compiled or estimated, and the decode roofline."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

import jax

from ...config import EngineConfig
from ...distributed.devices import is_out_of_memory
from ...errors import StartupError, first_line
from ...runner.memory import DoesNotFitError, gigabytes
from ..roofline import all_reduce_bytes, decode_bytes
from .footprint import compiled_footprint, estimated_footprint
from .offline import compile_step, layout_for
from .targets import Target

logger = logging.getLogger(__name__)

CEILING_CONTEXT = 1024
_REMEDY = "lower --kv-cache-tokens, --max-num-batched-tokens or --max-num-seqs"


@dataclass
class Plan:
    model: str
    target: str
    estimate: bool = False  # the figures come from shapes alone, and nothing was compiled
    problem: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    bytes_per_device: dict[str, int] = field(default_factory=dict)
    cache_tokens: int | None = None
    requests_at_max_model_len: int | None = None
    decode_ceiling: list[dict[str, int]] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return {"fits": self.problem is None, **asdict(self)}

    def as_text(self) -> str:
        verdict = "does not fit" if self.problem else "fits"
        lines = [f"{self.model} on {self.target}: {verdict}{' (an estimate)' * self.estimate}"]
        lines += [f"  {name:24}{value}" for name, value in self.settings.items()]
        if self.bytes_per_device:
            basis = "estimated from shapes, not compiled" if self.estimate else "compiled, not run"
            lines.append(f"Memory of each device ({basis})")
            lines += [f"  {k:24}{gigabytes(v):>9}" for k, v in self.bytes_per_device.items()]
            if "speculative_method" in self.settings:
                lines.append("Speculation's programs are counted in other and temporaries.")
            whose = "Each replica's" if self.settings["data_parallel_size"] > 1 else "The"
            lines.append(f"{whose} cache holds {self.cache_tokens:,} tokens.")
            lines.append(f"Requests of max_model_len that fit: {self.requests_at_max_model_len:,}")
            drafts = " with no drafts" * ("speculative_method" in self.settings)
            lines.append(
                f"Decode ceiling{drafts}, from memory bandwidth alone; real speed is lower"
            )
        lines += [
            "  {rows:>4} x {context:,} tokens: {tokens_per_second:,} tokens a second".format(**each)
            + ", or {with_all_reduces:,} with the all-reduces".format(**each)
            * (self.settings["tensor_parallel_size"] > 1)
            for each in self.decode_ceiling
        ]
        return "\n".join(lines)


def make_plan(config: EngineConfig, target_name: str, replicas: int = 1) -> Plan:
    """The ceilings are those of all replicas together. The other figures are one replica's."""
    target = Target.named(target_name).of_a_replica(replicas, config.tensor_parallel_size)
    plan = Plan(config.model, target_name, estimate=not target.has_compiler())
    try:
        if plan.estimate:
            logger.warning(
                "This is an estimate from shapes alone. With the `%s` extra installed, the "
                "programs are compiled, which also shows that the compiler accepts them.",
                target.extra,
            )
            layout = layout_for(config, target, target.stand_ins())
            memory = estimated_footprint(layout)
        else:
            layout = layout_for(config, target)
            logger.info("Compiling for %s, which takes a minute or so", target_name)
            memory = compiled_footprint(layout, compile_step(layout))
    except DoesNotFitError as error:
        plan.problem = str(error)
        return plan
    except jax.errors.JaxRuntimeError as error:
        reason = first_line(error)[:300]
        if not is_out_of_memory(error):
            raise StartupError(f"the compiler failed: {reason}") from None
        plan.problem = f"the compiler ran out of memory; {_REMEDY} ({reason})"
        return plan

    limits, total = layout.limits, target.memory(config.gpu_memory_utilization, layout.mesh.size)
    memory |= {"headroom": total - sum(memory.values()), "total": total}
    plan.bytes_per_device, plan.cache_tokens = memory, layout.cache_tokens
    plan.requests_at_max_model_len = limits.requests_at(limits.max_model_len)
    plan.settings = {
        "data_parallel_size": replicas,
        "tensor_parallel_size": layout.mesh.size,
        "dtype": layout.numerics.dtype,
        "quantization": layout.quantization,
        "kv_cache_dtype": layout.numerics.cache_dtype,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "block_size": limits.page_size,
    }
    if limits.state_entries:
        plan.settings["recurrent_states"] = limits.state_entries
    if speculation := config.speculative_config:
        plan.settings["speculative_method"] = speculation.method
        plan.settings["num_speculative_tokens"] = limits.max_drafts
        if speculation.model:
            plan.settings["drafter"] = speculation.model
    context = min(CEILING_CONTEXT, limits.max_model_len)
    most = min(limits.max_num_seqs, limits.requests_at(context))
    for each, busy in sorted({(1, 1), (most, replicas)}):
        rows, reading = each * busy, decode_bytes(layout, each, context) / target.chip.bandwidth
        sending = all_reduce_bytes(layout, each) / target.chip.links
        plan.decode_ceiling.append(
            {"rows": rows, "context": context, "tokens_per_second": int(rows / reading)}
            | {"with_all_reduces": int(rows / (reading + sending))}
        )
    int8 = "--quantization int8, " * (not layout.quantization)
    if memory["headroom"] < 0:
        plan.problem = f"each device is {gigabytes(-memory['headroom'])} short; {_REMEDY}"
    elif limits.max_model_len < (config.max_model_len or 0):
        plan.problem = (
            f"the cache holds a context of {limits.max_model_len:,} tokens, less than "
            f"--max-model-len; lower that, or try {int8}--kv-cache-dtype fp8 or a larger slice"
        )
    return plan
