"""From settings to a warm, running engine."""

import json
import logging
import math
from dataclasses import dataclass
from typing import Any

import jax

from ..sampling.grammar.compiler import GrammarCompiler
from ..sampling.rows import Vocabulary
from . import weights
from .attention.cpu import CpuAttention
from .attention.xla import XlaAttention
from .config import EngineConfig
from .defaults import read_defaults
from .device import find_device, free_memory, persist_compilations
from .errors import StartupError, first_line
from .intake import Intake
from .loop import EngineLoop
from .models.architecture import Architecture, Family
from .models.registry import identify
from .runner import Runner
from .scheduler import Scheduler
from .sizing import choose_dtype, choose_limits, gigabytes
from .source import ModelSource
from .stats import Stats
from .stepper import Stepper
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    """What the Python API and the server are both built on."""

    intake: Intake
    loop: EngineLoop
    stats: Stats

    def close(self) -> None:
        self.loop.close()
        self.intake.grammars.close()


def start_engine(config: EngineConfig) -> Engine:
    """Raises `StartupError`. Cheap checks come before downloads, and those before compilation."""
    device = find_device()
    persist_compilations()
    logger.info("Opening %s", config.model)
    source = ModelSource(config.model)
    family, arch = identify(source.config)
    defaults = read_defaults(config, source.folder)
    for key, default in defaults.describe().items():
        logger.info("Default %s: %s (%s)", key, json.dumps(default["value"]), default["source"])
    tokenizer = Tokenizer.load(source.folder, config.chat_template)
    if tokenizer is None:
        logger.warning(
            "%s has no tokenizer: prompts must be token ids, and text is empty", config.model
        )
    vocabulary = _vocabulary(arch, tokenizer, source.end_token_ids() | defaults.end_token_ids)
    try:
        runner = _start_runner(config, source, family, arch, device)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartupError(
            "not enough memory; lower --kv-cache-tokens, --max-num-seqs or "
            f"--max-num-batched-tokens ({first_line(error)})"
        ) from None

    stats = Stats()
    scheduler = Scheduler(runner.limits, stats, prefix_caching=config.enable_prefix_caching)
    grammars = GrammarCompiler(lambda: _text_pieces(vocabulary, tokenizer))
    intake = Intake(vocabulary, tokenizer, runner.limits.context, defaults, grammars)
    return Engine(intake, EngineLoop(Stepper(scheduler, runner, tokenizer)), stats)


def _vocabulary(arch: Architecture, tokenizer: Tokenizer | None, end_ids: set[int]) -> Vocabulary:
    size = arch.vocab_size
    if tokenizer is not None and tokenizer.end_token_id is not None:
        end_ids.add(tokenizer.end_token_id)
    usable = size if tokenizer is None else min(size, tokenizer.size)
    ends = frozenset(token for token in end_ids if 0 <= token < usable)
    return Vocabulary(size, usable, ends, None if tokenizer is None else tokenizer.encode)


def _text_pieces(vocabulary: Vocabulary, tokenizer: Tokenizer | None) -> list[bytes]:
    """Each token's bytes, or none if it is special, an end token, or unknown to the tokenizer."""
    assert tokenizer is not None
    hidden = (tokenizer.special_ids - tokenizer.marker_ids) | vocabulary.end_ids
    pieces = [b"" if t in hidden else tokenizer.piece(t) for t in range(vocabulary.usable)]
    return pieces + [b""] * (vocabulary.size - vocabulary.usable)


def _start_runner(
    config: EngineConfig, source: ModelSource, family: Family, arch: Architecture, device: Any
) -> Runner:
    free, platform = free_memory(device), device.platform
    model = weights.abstract_decoder(arch, "float32")
    dtype = choose_dtype(config, platform, weights.size_in_bytes(model) // 4, free)
    if dtype != "float32":
        model = weights.abstract_decoder(arch, dtype)
    weight_bytes = weights.size_in_bytes(model)
    backend = (CpuAttention if platform == "cpu" else XlaAttention)(config.block_size)
    page = backend.cache_shape(1, arch.kv_heads, arch.head_size, dtype)
    page_bytes = math.prod(page.shape) * page.dtype.itemsize * arch.layers
    limits = choose_limits(
        config, arch, platform, weight_bytes=weight_bytes, page_bytes=page_bytes, free=free
    )

    if config.load_format == "dummy":
        fill, kind = weights.random_weights(), "random weights"
    else:
        files, kind = source.weight_files(), "weights"
        fill = weights.checkpoint_weights(files, family.sources(arch), model)
    logger.info("Loading %s of %s in %s", gigabytes(weight_bytes), kind, dtype)
    runner = Runner(weights.fill_decoder(model, fill, device), backend, limits, device)
    logger.info("Warming up: compiling every shape, or loading it from an earlier run")
    runner.warm_up()
    logger.info("Device: %s (%s)", device.device_kind, platform)
    logger.info(
        "KV cache: %s tokens in %s; context %s tokens; %d requests at once",
        f"{limits.pages * limits.page_size:,}",
        gigabytes((limits.pages + 1) * page_bytes),
        f"{limits.context:,}",
        limits.slots,
    )
    return runner
