"""Gives each replica devices of its own. Run as a module, it says which this machine has."""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...engine.distributed.devices import find_devices, free_host_memory, has_tpu, usable_cores
from ...engine.distributed.shares import ONE_HOST, TPU_BOUNDS, Machine, chips_of_a_replica
from ...engine.distributed.tpu_workers import find_workers
from ...engine.errors import StartupError

logger = logging.getLogger(__name__)

TPU_PORT = 8476  # libtpu's default; each replica takes the next


class Placement(NamedTuple):
    variables: dict[str, str]
    cores: list[int] | None = None
    host_memory: int | None = None


def may_have_accelerator() -> bool:
    """It opens no device, since the process that does so keeps it."""
    if os.environ.get("JAX_PLATFORMS", "").partition(",")[0] == "cpu":
        return False
    return has_tpu() or find_spec("jax_plugins") is not None


def place(replicas: int, tensor_parallel_size: int | None) -> list[Placement]:
    if replicas == 1:
        return [Placement({})]
    machine = _find_machine()
    if machine.platform == "cpu":
        return _on_cores(replicas)
    return on_accelerators(machine, replicas, tensor_parallel_size)


def on_accelerators(
    machine: Machine, replicas: int, tensor_parallel_size: int | None
) -> list[Placement]:
    is_tpu = machine.platform == "tpu"
    variable = "TPU_VISIBLE_CHIPS" if is_tpu else "CUDA_VISIBLE_DEVICES"
    each = chips_of_a_replica(machine, replicas, tensor_parallel_size)
    names = (os.environ.get(variable) or ",".join(map(str, range(machine.chips)))).split(",")
    placements = []
    for index in range(replicas):
        variables = {variable: ",".join(names[index * each :][:each])}
        if is_tpu:  # each replica is a slice of its own
            variables |= {
                "TPU_CHIPS_PER_PROCESS_BOUNDS": TPU_BOUNDS[each],
                "TPU_PROCESS_BOUNDS": "1,1,1",
                "TPU_PROCESS_PORT": str(TPU_PORT + index),
                "TPU_PROCESS_ADDRESSES": f"localhost:{TPU_PORT + index}",
                "TPU_WORKER_ID": "0",
                "CLOUD_TPU_TASK_ID": "0",
                "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            }
        placements.append(Placement(variables))
    return placements


def _on_cores(replicas: int) -> list[Placement]:
    if (usable := usable_cores()) < replicas:
        logger.warning("%d replicas share %d cores, so each will be slower", replicas, usable)
    threads = os.environ.get("TOKENLOOM_CPU_THREADS") or str(max(1, usable // replicas))
    cores = sorted(os.sched_getaffinity(0), key=_position) if sys.platform == "linux" else []
    each, memory = len(cores) // replicas, free_host_memory() // replicas
    return [
        Placement({"TOKENLOOM_CPU_THREADS": threads}, cores[index * each :][:each] or None, memory)
        for index in range(replicas)
    ]


def _position(core: int) -> list[int]:
    """It keeps a socket's cores, and a core's threads, together."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    with suppress(OSError, ValueError):
        return [int((topology / name).read_text()) for name in ("physical_package_id", "core_id")]
    return [0, core]


def _find_machine() -> Machine:
    if not may_have_accelerator():
        return Machine("cpu", 1, 1)
    with suppress(OSError, ValueError):
        if has_tpu() and (workers := find_workers()) and len(workers.names) > 1:
            raise StartupError(f"this slice has {len(workers.names)} hosts, and {ONE_HOST}")
    command = [sys.executable, "-P", "-m", __name__]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"the devices could not be listed: {cause}")
    return Machine(*json.loads(probe.stdout.splitlines()[-1]))


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    found = find_devices()
    chips = {tuple(each.coords) if each.platform == "tpu" else each.id for each in found}
    print(json.dumps(Machine(found[0].platform, len(found), len(chips))))
