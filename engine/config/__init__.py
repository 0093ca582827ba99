"""The engine's settings. Each one's default, range and help are declared here and nowhere else."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ...sampling.checks import BOOLEAN, Checked, Integer, Number, OneOf
from ...sampling.errors import InvalidRequestError, refuse
from ...sampling.params import OPTIONS, LogprobsMode
from ..errors import StartupError, nearest
from ..settings import QUANTIZATION, TEXT, TEXTS, setting, settings_of
from .lora import LoraShape, check_lora_modules
from .speculation import SpeculativeConfig, check_speculation


class BatchSize(NamedTuple):
    tokens: int
    seqs: int


# These defaults depend on the device, so start-up applies them to settings that are `None`.
CPU_BATCH = BatchSize(tokens=256, seqs=32)
ACCELERATOR_BATCH = BatchSize(tokens=2048, seqs=256)
# Under --batch-invariant every step is padded to at least this. On an accelerator, a product of so
# many tokens takes little longer than reading its weights.
CPU_INVARIANT_BATCH = BatchSize(tokens=32, seqs=16)
ACCELERATOR_INVARIANT_BATCH = BatchSize(tokens=256, seqs=128)
CPU_CACHE_BYTES = 2 * 10**9
ACCELERATOR_SHARE = 0.9  # of a device's memory
PAGE_SIZE = 16
TPU_PAGE_SIZES = 64, 128, 256, 512, 1024  # the smallest whose page table fits is taken


def _check_override(name: str, value: Any) -> Any:
    if not isinstance(value, str | Mapping):
        raise refuse(name, "a dict or its JSON", value)
    return value


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Each field is a flag of `tokenloom serve`. `None` is chosen from the model and the device."""

    model: str
    revision: str | None = setting(
        None, TEXT, "a branch, tag or commit of a hub model", group="model"
    )
    architecture: str | None = setting(
        None, TEXT, "the text of a config.json, for random weights", group=None
    )
    quantization: str | None = setting(
        None,
        QUANTIZATION,
        "int8 quantizes weights as they load; the others only check that the checkpoint is of "
        "that kind (default: as stored)",
        group="model",
    )
    dtype: str = setting(
        "auto",
        OneOf(("auto", "float32", "bfloat16")),
        "auto loses nothing of the checkpoint on a CPU with room, and is bfloat16 elsewhere",
        group="model",
    )
    load_format: str = setting(
        "auto",
        OneOf(("auto", "safetensors", "dummy")),
        "dummy makes random weights, and needs only config.json",
        group="model",
    )
    hf_overrides: str | Mapping[str, Any] | None = setting(
        None,
        Checked(str, _check_override),
        "values that beat config.json's, such as its rope_scaling",
        group="model",
        metavar="JSON",
    )
    chat_template: str | None = setting(
        None,
        TEXT,
        "a Jinja template, in place of the model's",
        group="model",
        metavar="FILE_OR_TEXT",
    )

    max_model_len: int | None = setting(
        None,
        Integer(1),
        "tokens of prompt plus output (default: the model's context)",
        group="capacity",
    )
    max_num_seqs: int | None = setting(
        None,
        Integer(1),
        f"requests that run at once (default: {CPU_BATCH.seqs} on a CPU, "
        f"else {ACCELERATOR_BATCH.seqs})",
        group="capacity",
    )
    max_num_batched_tokens: int | None = setting(
        None,
        Integer(1),
        f"tokens in one step (default: {CPU_BATCH.tokens} on a CPU, "
        f"else {ACCELERATOR_BATCH.tokens})",
        group="capacity",
    )
    kv_cache_tokens: int | None = setting(
        None,
        Integer(1),
        f"the cache's size (default: up to {CPU_CACHE_BYTES / 1e9:g} GB on a CPU, "
        "else what is free)",
        group="capacity",
    )
    kv_cache_dtype: str = setting(
        "auto",
        OneOf(("auto", "fp8", "fp8_e4m3")),
        "fp8 rounds keys and values to one byte (default: %(default)s, the --dtype)",
        group="capacity",
    )
    gpu_memory_utilization: float | None = setting(
        None,
        Number(0, 1, above=True),
        f"of each GPU's or TPU's memory, to take in all (default: {ACCELERATOR_SHARE})",
        group="capacity",
        metavar="FRACTION",
    )
    block_size: int | None = setting(
        None,
        Integer(1, 1024),
        f"tokens in a page of the cache (default: {PAGE_SIZE}; "
        f"on a TPU, {TPU_PAGE_SIZES[0]} or more)",
        group="capacity",
    )
    enable_prefix_caching: bool = setting(
        True,
        BOOLEAN,
        "reuse the pages of prompts that start alike (on unless turned off)",
        group="capacity",
    )

    speculative_config: SpeculativeConfig | None = setting(
        None,
        Checked(str, check_speculation),
        """draft tokens and verify several in a step, such as '{"method": "ngram"}'""",
        group="model",
        metavar="JSON",
    )

    enable_lora: bool = setting(False, BOOLEAN, "keep room for LoRA adapters", group="LoRA")
    lora_modules: Mapping[str, str] | None = setting(
        None,
        Checked(list[str], check_lora_modules),
        "adapters to load at start-up, which requests choose by name; it implies --enable-lora",
        group="LoRA",
        metavar="NAME=PATH",
    )
    max_loras: int = setting(
        4, Integer(1), "adapters that one step can use (default: %(default)s)", group="LoRA"
    )
    max_lora_rank: int = setting(
        16, Integer(1), "the highest rank of any adapter (default: %(default)s)", group="LoRA"
    )
    lora_target_modules: Sequence[str] | None = setting(
        None,
        TEXTS,
        "keep room only on these, such as q_proj v_proj (default: on every linear layer)",
        group="LoRA",
        metavar="MODULE",
    )

    tensor_parallel_size: int | None = setting(
        None,
        Integer(1),
        "devices to split the model over (default: as many as its heads divide among)",
        group="devices",
    )
    attention_backend: str = setting(
        "auto",
        OneOf(("auto", "xla", "cpu", "tpu", "gpu")),
        "xla uses no kernel of ours (default: %(default)s, the platform's kernels)",
        group="devices",
    )
    batch_invariant: bool = setting(
        False,
        BOOLEAN,
        "give a request the same bits in any batch, as the CPU kernels always do",
        group="devices",
    )
    tpu_write_kernel: bool = setting(
        True, BOOLEAN, "write the cache with a kernel (on unless turned off)", group="devices"
    )
    tpu_tuned_blocks: bool = setting(
        True, BOOLEAN, "attend in JAX's tuned blocks (on unless turned off)", group="devices"
    )
    tpu_expert_tiling: bool = setting(
        True, BOOLEAN, "give the experts' product a tiling (on unless turned off)", group="devices"
    )
    tpu_quantized_kernel: bool = setting(
        True,
        BOOLEAN,
        "multiply by quantized checkpoints' weights with a kernel (on unless turned off)",
        group="devices",
    )
    step_timeout: int = setting(
        300,
        Integer(1),
        "a step that takes longer counts as a stalled device (default: %(default)s)",
        group="devices",
        metavar="SECONDS",
    )
    profile_dir: str | None = setting(
        None,
        TEXT,
        "write a JAX profiler trace of the first 100 steps",
        group="devices",
        metavar="DIR",
    )

    generation_config: str = setting(
        "auto",
        TEXT,
        "where defaults come from (default: %(default)s, the model's generation_config.json)",
        group="sampling",
        metavar="auto|none|lmdeploy|PATH",
    )
    override_generation_config: str | Mapping[str, Any] | None = setting(
        None,
        Checked(str, _check_override),
        """defaults that beat the file's, such as '{"temperature": 0.6}'""",
        group="sampling",
        metavar="JSON",
    )
    seed: int | None = setting(
        None,
        Integer(0),
        "makes requests that have no seed repeat from run to run (default: they do not)",
        group="sampling",
    )
    logprobs_mode: LogprobsMode | None = setting(
        None,
        OPTIONS["logprobs_mode"].type,
        f"for requests that do not say (default: {OPTIONS['logprobs_mode'].default})",
        group="sampling",
    )

    def __post_init__(self) -> None:
        try:
            for name, declared in settings_of(self).items():
                if (value := getattr(self, name)) is not None:
                    object.__setattr__(self, name, declared.type.check(name, value))
        except InvalidRequestError as error:
            raise StartupError(error.message) from None

    @classmethod
    def from_settings(
        cls, model: str | os.PathLike[str], settings: dict[str, Any]
    ) -> "EngineConfig":
        known = [field.name for field in fields(cls)]
        for name in settings.keys() - known:
            raise StartupError(f"unknown setting {name!r}; {nearest(name, known)}")
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(model=os.fspath(model), **given)


_HOSTS = "several hosts (a TPU VM finds these by itself)"


@dataclass(frozen=True, kw_only=True)
class SliceConfig:
    """How this host finds the others. The three are checked together, when it joins them."""

    coordinator_address: str | None = setting(
        None, TEXT, "on the host with id 0", group=_HOSTS, metavar="HOST:PORT"
    )
    num_processes: int | None = setting(None, Integer(), "one for each host", group=_HOSTS)
    process_id: int | None = setting(
        None, Integer(), "0 leads, and serves HTTP", group=_HOSTS, metavar="I"
    )


@dataclass(frozen=True)
class Numerics:
    """The number formats and kernels that start-up chose from the settings and the device."""

    dtype: str  # of the inputs to matrix products, and usually of the KV cache
    platform: str  # cpu, gpu or tpu; matrix products are written differently for each
    int8: bool = False
    expert_kernel: bool = False  # experts use the GPU's grouped matmul kernel, or the TPU's tiles
    kernels: str = "xla"  # the backend whose kernels serve: cpu, gpu, tpu, or xla for none
    stored_dtype: str | None = None  # set where the CPU kernels keep the checkpoint's own type
    quantized_kernel: bool = False  # quantized matrices use the GPU's or the TPU's own kernel
    fp8_cache: bool = False
    lora: LoraShape | None = None
    batch_invariant: bool = False  # never set with the CPU kernels, which need no help

    @property
    def native(self) -> bool:
        """The CPU kernels serve. Their arithmetic is float32, whatever the `dtype`."""
        return self.kernels == "cpu"

    @property
    def cache_dtype(self) -> str:
        return "float8_e4m3fn" if self.fp8_cache else self.dtype

    @property
    def weight_dtype(self) -> str:
        return self.stored_dtype or self.dtype
