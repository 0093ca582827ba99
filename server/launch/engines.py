"""Starts what a front end talks to: an engine in its own process, or replicas in others."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Protocol

from ...engine.chat.formats import MARKERS
from ...engine.client import EngineClient
from ...engine.config import EngineConfig, SliceConfig
from ...engine.distributed.shares import ONE_HOST
from ...engine.errors import StartupError
from ...engine.tokenizer.tokenizer import Tokenizer
from ..config import ReplicaConfig
from ..replicas.client import ReplicaClient
from ..replicas.link import Start
from ..replicas.placement import may_have_accelerator, place
from ..replicas.pool import Pool


class Backend(Protocol):
    @property
    def client(self) -> EngineClient: ...

    @property
    def tokenizer(self) -> Tokenizer | None: ...


def needs_processes(replicas: ReplicaConfig) -> bool:
    """On a CPU the engine and HTTP share the cores anyway, so by default they share a process."""
    if replicas.data_parallel_size > 1:
        return True
    return may_have_accelerator() if replicas.engine_process is None else replicas.engine_process


@contextmanager
def started_pool(
    config: EngineConfig, replicas: ReplicaConfig, slice_config: SliceConfig, expects_updates: bool
) -> Iterator[Pool]:
    size = replicas.data_parallel_size
    if size > 1 and any(value is not None for value in vars(slice_config).values()):
        raise StartupError(ONE_HOST)
    placements = place(size, config.tensor_parallel_size)
    with closing(Pool(Start(config, slice_config, expects_updates), placements)) as pool:
        yield pool


class RemoteEngines:
    def __init__(self, pool: Pool, config: EngineConfig) -> None:
        """Waits until every replica is warm. Raises `StartupError`."""
        pool.wait_until_started()
        self.client = ReplicaClient(pool, config.seed)
        self.tokenizer = Tokenizer.load(pool.ready.tokenizer_folder, config.chat_template, MARKERS)
