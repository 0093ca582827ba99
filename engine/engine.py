"""Starts an engine: from settings to loaded weights, compiled programs and a running loop."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..sampling.grammar.compiler import GrammarCompiler
from ..sampling.rows import Vocabulary
from .architecture import Architecture
from .chat.formats import MARKERS, format_end_ids
from .config import EngineConfig
from .core.loop import EngineLoop
from .core.step import EngineCore
from .distributed.devices import is_out_of_memory, set_gpu_share
from .distributed.multihost import Hosts
from .errors import StartupError, first_line
from .inputs.generation_config import read_defaults
from .kernels.cpu import build
from .loader.checkpoint import Checkpoint
from .messages import CompileGrammar, EngineInfo
from .runner.executor import Command
from .runner.layout import ModelLayout
from .runner.memory import gigabytes
from .runner.model_runner import ModelRunner
from .runner.profiler import Profiler
from .runner.startup import start_executor
from .scheduler.scheduler import Scheduler
from .speculation.speculator import start_speculator
from .stats import EngineStats
from .tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    """A running engine in this process, as the code that started it holds it."""

    client: EngineLoop
    tokenizer: Tokenizer | None  # it never changes, so the front end shares it
    layout: ModelLayout
    tokenizer_folder: Path

    def start_grammar_compiler(self) -> None:
        """A server does so before it listens, or its first guided request would wait."""
        if self.tokenizer is not None:
            logger.info("Starting the grammar compiler")
            self.client.call(CompileGrammar({"json_object": True})).result()

    def close(self) -> None:
        self.client.close()


def start_engine(
    config: EngineConfig,
    hosts: Hosts | None = None,
    *,
    shares_process: bool = False,
    expects_updates: bool = False,
) -> Engine:
    """Raises `StartupError`. Cheap checks come before downloads, and those before compilation.

    `shares_process` leaves some of a GPU's pool for the arrays of the caller's own program.
    `expects_updates` also compiles what weights of another dtype than the checkpoint's would need.
    """
    hosts, profiler = hosts or Hosts(), Profiler(config.profile_dir)
    set_gpu_share(config)
    logger.info("Opening %s", config.model)
    source = Checkpoint(config)
    defaults = read_defaults(config, source.folder)
    for key, default in defaults.describe().items():
        logger.info("Default %s: %s (%s)", key, json.dumps(default["value"]), default["source"])
    tokenizer = Tokenizer.load(source.tokenizer_folder, config.chat_template, MARKERS)
    if tokenizer is None:
        logger.warning(
            "%s has no tokenizer: prompts must be token ids, and text is empty", config.model
        )
    end_ids = source.end_token_ids() | defaults.end_token_ids
    vocabulary = _vocabulary(source.arch, tokenizer, end_ids)
    default_adapter = source.adapter
    adapters = {name: source.open_adapter(at) for name, at in (config.lora_modules or {}).items()}
    with _explaining_memory():
        executor = start_executor(config, source, hosts, shares_process, expects_updates)
        runner = ModelRunner(executor, hosts.broadcast_command)
        runner.warm_up()
    _report(runner.executor.layout)

    limits = runner.limits
    stats = EngineStats(adapters=tuple(adapters))
    scheduler = Scheduler(limits, stats, prefix_caching=config.enable_prefix_caching)
    scheduler.default_adapter = default_adapter
    grammars = GrammarCompiler(lambda: _text_pieces(vocabulary, tokenizer))
    info = EngineInfo(
        vocabulary=vocabulary,
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        defaults=defaults,
    )
    speculator = start_speculator(config, scheduler, runner, tokenizer)
    core = EngineCore(scheduler, runner, tokenizer, grammars, profiler, speculator)
    core.adapters = adapters
    loop = EngineLoop(core, executor.updater, grammars, info, config.step_timeout, config.seed)
    if config.seed is not None:
        logger.info("Requests that have no seed take theirs from --seed %d", config.seed)
    hosts.on_host_lost = loop.fail
    return Engine(loop, tokenizer, runner.executor.layout, source.tokenizer_folder)


def follow(config: EngineConfig, hosts: Hosts, *, expects_updates: bool = False) -> None:
    """On a follower host, replays the leader's commands, from its warm-up until it stops."""
    with _explaining_memory():
        executor = start_executor(
            config, Checkpoint(config), hosts, expects_updates=expects_updates
        )
    logger.info("Following the leader, which serves HTTP")
    for command, arrays in hosts.receive_commands():
        executor.run(Command(command), *arrays)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            "not enough memory; lower --kv-cache-tokens, --max-num-seqs or "
            f"--max-num-batched-tokens ({first_line(error)})"
        ) from None


def _report(layout: ModelLayout) -> None:
    mesh, limits = layout.mesh, layout.limits
    logger.info(
        "Device: %d x %s, with %s",
        *(mesh.size, mesh.devices[0].device_kind, type(layout.backend).__name__),
    )
    if layout.numerics.batch_invariant:
        logger.info(
            "Batch invariance: every step is padded to %d tokens and %d rows; `tokenloom doctor` "
            "tests it on this device",
            *(limits.token_buckets[0], limits.row_buckets[0]),
        )
    if lora := layout.numerics.lora:
        logger.info("LoRA: %d adapters at once, of rank up to %d", lora.slots, lora.rank)
    if layout.numerics.native:
        logger.info("CPU kernels: %s", build.describe())
    logger.info(
        "KV cache: %s tokens of %s in %s; context %s tokens; %d requests at once",
        f"{layout.cache_tokens:,}",
        layout.numerics.cache_dtype,
        gigabytes(layout.cache_bytes_per_device * mesh.size),
        f"{limits.max_model_len:,}",
        min(limits.max_num_seqs, limits.state_entries or limits.max_num_seqs),
    )
    if limits.state_entries:
        logger.info(
            "Of that, %s are %d recurrent states: one for each request, and the rest as snapshots",
            gigabytes(limits.state_entries * layout.costs.entry_bytes * mesh.size),
            limits.state_entries,
        )


def _vocabulary(arch: Architecture, tokenizer: Tokenizer | None, end_ids: set[int]) -> Vocabulary:
    size = arch.vocab_size
    if tokenizer is not None:
        end_ids |= format_end_ids(tokenizer)
        if tokenizer.end_token_id is not None:
            end_ids.add(tokenizer.end_token_id)
    usable = size if tokenizer is None else min(size, tokenizer.size)
    ends = frozenset(token for token in end_ids if 0 <= token < usable)
    return Vocabulary(size, usable, ends)


def _text_pieces(vocabulary: Vocabulary, tokenizer: Tokenizer | None) -> list[bytes]:
    """Each token's bytes, or none if it is special, an end token, or unknown to the tokenizer."""
    assert tokenizer is not None
    hidden = (tokenizer.special_ids - tokenizer.marker_ids) | vocabulary.end_ids
    pieces = [b"" if t in hidden else tokenizer.piece(t) for t in range(vocabulary.usable)]
    return pieces + [b""] * (vocabulary.size - vocabulary.usable)
