"""What operations have changed since start-up, so that a restarted replica can catch up."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from ...engine.messages import (
    LoadLora,
    Operation,
    Pause,
    Resume,
    Sleep,
    UnloadLora,
    UpdateWeights,
    WakeUp,
)

Key = tuple[int, str]  # they sort in the order of a replay
WEIGHTS, SLEEP, PAUSE = (0, ""), (2, ""), (3, "")
_MODEL_FILES = ".safetensors", "config.json", "tokenloom.json"


def adapter_key(name: str) -> Key:
    return 1, name


@dataclass(frozen=True, eq=False)
class Entry:
    """The operation that last set one part of an engine's state."""

    operation: Operation
    files: object = None  # what `_files_of` gave at the time

    @property
    def can_be_replayed(self) -> bool:
        """A trainer may have deleted the checkpoint since, or saved a later one over it."""
        return self.files == _files_of(self.operation)


# The parts that differ from those of an engine that has no adapters and has just started.
Journal = dict[Key, Entry]


def at_start(adapters: Mapping[str, str]) -> Journal:
    loads = (LoadLora(name, path, replace=True) for name, path in adapters.items())
    return {adapter_key(load.name): Entry(load, _files_of(load)) for load in loads}


def entries_of(operation: Operation) -> dict[Key, Entry | None]:
    """What it sets, if it succeeds. `None` removes a key."""
    match operation:
        case UpdateWeights():
            return {WEIGHTS: Entry(operation, _files_of(operation))}
        case LoadLora(name):
            return {
                adapter_key(name): Entry(replace(operation, replace=True), _files_of(operation))
            }
        case UnloadLora(name):
            return {adapter_key(name): None}
        case Sleep(level):
            return {SLEEP: Entry(Sleep()), **({WEIGHTS: Entry(operation)} if level == 2 else {})}
        case WakeUp():
            return {SLEEP: Entry(operation)}
        case Pause() | Resume():
            return {PAUSE: Entry(operation)}
    return {}


def record(journal: Journal, entries: dict[Key, Entry | None]) -> None:
    for key, entry in entries.items():
        if entry is None:
            journal.pop(key, None)
        else:
            journal[key] = entry


def differences(own: Journal, wanted: Journal) -> list[Key]:
    return sorted(key for key in own | wanted if own.get(key) is not wanted.get(key))


def _files_of(operation: Operation) -> object:
    if isinstance(operation, UpdateWeights):
        return files_in(operation.source)
    return files_in(operation.path) if isinstance(operation, LoadLora) else None


def files_in(folder: str) -> object:
    """The sizes and times of the files that hold a model or an adapter. None for no folder."""
    with suppress(OSError, ValueError), os.scandir(os.path.expanduser(folder)) as files:
        own = {file.name: file.stat() for file in files if file.name.endswith(_MODEL_FILES)}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in own.items()}
    return None
