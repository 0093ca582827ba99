"""Divides a host's chips among replicas, for the server and for `plan`."""

from typing import NamedTuple

from ..errors import StartupError

ONE_HOST = "replicas share one host; for several, run a server on each behind a router"
# The shapes in which a process can take some of a host's chips, as in JAX's multi-process tests.
TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}


class Machine(NamedTuple):
    platform: str
    devices: int
    chips: int  # a tpu7x chip is two devices


def chips_of_a_replica(machine: Machine, replicas: int, tensor_parallel_size: int | None) -> int:
    """As many as `tensor_parallel_size` takes, or else an equal share."""
    most = machine.chips // replicas
    sizes = [size for size in range(1, most + 1) if machine.platform != "tpu" or size in TPU_BOUNDS]
    needed = -(-(tensor_parallel_size or 1) * machine.chips // machine.devices)
    if not (fitting := [size for size in sizes if size >= needed]):
        raise StartupError(
            f"{replicas} replicas need {replicas * needed} {machine.platform.upper()} chips, and "
            f"there are {machine.chips}; lower --data-parallel-size or --tensor-parallel-size"
        )
    return fitting[0] if tensor_parallel_size else fitting[-1]
