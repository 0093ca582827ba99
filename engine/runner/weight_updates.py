"""Replaces a loaded model's weights on every host, one weight group at a time."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ...sampling.errors import InvalidRequestError
from ..adapter import Adapter
from ..config import EngineConfig
from ..distributed.multihost import Hosts
from ..errors import StartupError, first_line
from ..loader.assemble import assemble_group, read_group
from ..loader.checkpoint import Checkpoint
from ..loader.lora.reader import ReadBase
from ..loader.updates import WeightSource, open_update
from ..models.tensors import WeightGroup, weight_groups
from .layout import Leaves, ModelLayout

logger = logging.getLogger(__name__)


class WeightUpdater:
    """Any thread may open weights. All hosts must call the other methods in the same order.

    Those return an error and do not raise it, so that a follower goes on to its next command.
    """

    def __init__(
        self, config: EngineConfig, served: Checkpoint, layout: ModelLayout, hosts: Hosts
    ) -> None:
        self._config, self._served, self._layout, self._hosts = config, served, layout, hosts
        self.incoming: WeightSource | None = None  # what `load` will read
        self._read_table: ReadBase | None = None  # that of the last update

    def open(self, source: str | Mapping[str, Any]) -> WeightSource:
        try:
            return open_update(source, self._config, self._served, self._layout.mesh)
        except StartupError as error:
            origin = source if isinstance(source, str) else "these arrays"
            raise InvalidRequestError("source", f"cannot update from {origin}: {error}") from None

    def open_adapter(self, path: str) -> Adapter:
        try:
            return self._served.open_adapter(path, self._read_table)
        except StartupError as error:
            raise InvalidRequestError("path", str(error)) from None

    def check(self, path: str) -> Exception | None:
        """The followers open what the leader has opened already."""

        def open_own() -> None:
            self.incoming = self.incoming if self._hosts.is_leader else self.open(path)

        return self.on_all_hosts(open_own)

    def load(self, groups: list[Leaves]) -> Exception | None:
        """Refills each group's list.

        All the old arrays go first. So the embeddings and the head, which may be far larger than a
        layer, are loaded in the layers' room.
        """
        source, self.incoming = self.incoming, None
        assert source is not None
        self._read_table = source.read_table
        for leaves in groups:
            free(leaves)
        for group, leaves in zip(weight_groups(self._layout.arch), groups, strict=True):
            if error := self._load_group(source, group, leaves):
                return error
        return None

    def _load_group(
        self, source: WeightSource, group: WeightGroup, leaves: Leaves
    ) -> Exception | None:
        arch, numerics, mesh = self._layout.arch, self._layout.numerics, self._layout.mesh
        tensors = {}
        # Assembling has collectives, in which the others would wait for a host that failed to read.
        return self.on_all_hosts(
            lambda: tensors.update(read_group(source.read, arch, group, mesh))
        ) or self.on_all_hosts(
            lambda: leaves.extend(assemble_group(tensors, arch, group.kind, numerics, mesh).leaves)
        )

    def on_all_hosts(self, work: Callable[[], None]) -> Exception | None:
        error = None
        try:
            work()
        except Exception as caught:
            error = caught
            if not self._hosts.is_leader:
                logger.error("This host failed: %s", first_line(error))
        if self._hosts.all_reduce_min(error is None):
            return None
        return error or StartupError("another host failed, and its log says why")


def free(arrays: list[Any]) -> None:
    """Gives their memory back now, whoever else refers to them, and empties the list."""
    for array in jax.tree.leaves(arrays):
        array.delete()
    arrays.clear()
