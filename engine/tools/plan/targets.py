"""The machines that can be planned for, and devices that stand in for them in the compiler."""

import importlib.metadata
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc

from ...distributed import gpu_pool
from ...distributed.cuda import Card
from ...distributed.devices import keep_libtpu_offline, usable_tpu_bytes
from ...distributed.shares import ONE_HOST, Machine, chips_of_a_replica
from ...errors import StartupError, first_line
from ..roofline import PUBLISHED

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """An accelerator's figures, for one JAX device. On a tpu7x that is half a chip."""

    kind: str  # JAX's `device_kind`
    memory: float  # bytes, as the runtime counts them
    links: float  # bytes a second that it can send to the other chips, over all its links
    topologies: dict[int, str]  # keyed by the number in the slice's name, such as the 8 of v5e-8
    cores_per_device: int = 1  # the name of a v5p slice counts cores

    @property
    def bandwidth(self) -> float:
        return PUBLISHED[self.kind].bandwidth


_TOPOLOGIES_2D = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8"}
_TOPOLOGIES_3D = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4"}
_H100_MEMORY = 84_942_979_072
_IDLE_H100 = Card(_H100_MEMORY, free=_H100_MEMORY - GIB // 2)  # allows for the CUDA context
CHIPS = {
    "v5e": Chip("TPU v5 lite", 15.75 * GIB, 200e9, _TOPOLOGIES_2D),
    "v6e": Chip("TPU v6 lite", 31.25 * GIB, 400e9, _TOPOLOGIES_2D),
    "v5p": Chip("TPU v5", 95.74 * GIB, 600e9, _TOPOLOGIES_3D, cores_per_device=2),
    "tpu7x": Chip("TPU7x", 94.75 * GIB, 300e9, _TOPOLOGIES_3D),
    "h100": Chip(
        "NVIDIA H100 80GB HBM3", _H100_MEMORY, 450e9, {n: f"1x1x{n}" for n in (1, 2, 4, 8)}
    ),
}

# XLA's GpuTargetConfigProto for an H100 SXM.
_H100_DEVICE = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "device_memory_size": _H100_MEMORY,
    "memory_bandwidth": int(CHIPS["h100"].bandwidth),
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    **dict.fromkeys(("threads_per_block_limit", "thread_dim_limit_x", "thread_dim_limit_y"), 1024),
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
    # With no versions, XLA would keep branches and library calls out of CUDA graphs.
    **dict.fromkeys(("driver_version", "runtime_version"), '"13.0.0"'),
}
_H100 = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 } "
    f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in _H100_DEVICE.items())} }}"
)


@dataclass(frozen=True)
class Target:
    family: str
    size: int
    share: int | None = None  # the devices of one replica, if it has only some

    @classmethod
    def named(cls, name: str) -> "Target":
        found = re.fullmatch(r"(\w+)(?:-(\d{1,4}))?", name.lower().replace("v5litepod", "v5e"))
        if found and found[1] in CHIPS and int(found[2] or 1) in CHIPS[found[1]].topologies:
            return cls(found[1], int(found[2] or 1))
        known = (
            f"{family}-{'|'.join(map(str, chip.topologies))}" for family, chip in CHIPS.items()
        )
        raise StartupError(f"cannot plan for {name!r}; the targets are {', '.join(known)}")

    @property
    def chip(self) -> Chip:
        return CHIPS[self.family]

    @property
    def platform(self) -> str:
        return "gpu" if self.family == "h100" else "tpu"

    @property
    def devices_on_a_host(self) -> int:
        return 8 // self.chip.cores_per_device  # no machine has more

    @property
    def device_count(self) -> int:
        return self.share or self.size // self.chip.cores_per_device

    def of_a_replica(self, replicas: int, tensor_parallel_size: int | None) -> "Target":
        if replicas == 1:
            return self
        devices, per_chip = self.device_count, 2 if self.family == "tpu7x" else 1
        if devices > self.devices_on_a_host:
            raise StartupError(f"{self.family}-{self.size} has several hosts, and {ONE_HOST}")
        machine = Machine(self.platform, devices, devices // per_chip)
        chips = chips_of_a_replica(machine, replicas, tensor_parallel_size)
        return replace(self, share=chips * per_chip)

    @property
    def extra(self) -> str:
        """The extra that has this target's compiler."""
        return "cuda" if self.platform == "gpu" else "tpu"

    def memory(self, share: float | None, devices: int) -> int:
        """The bytes that JAX would have of each of that many idle devices."""
        if self.platform != "gpu":
            return int(self.chip.memory)
        return int(gpu_pool.pool_fraction(share, [_IDLE_H100] * devices) * _H100_MEMORY)

    def usable_memory(self, share: float | None, devices: int) -> int:
        """The part of `memory` that `serve` would fill."""
        memory = self.memory(share, devices)
        if self.platform != "gpu":
            return usable_tpu_bytes(share, memory)
        stats = {"bytes_limit": memory, "bytes_in_use": 0, "pool_bytes": 0}
        return gpu_pool.usable_bytes(share, stats, _IDLE_H100, devices)

    def has_compiler(self) -> bool:
        needed = ("jax-cuda.*-pjrt", "triton") if self.platform == "gpu" else ("libtpu",)
        installed = [each.name.replace("_", "-") for each in importlib.metadata.distributions()]
        return all(any(re.fullmatch(package, name) for name in installed) for package in needed)

    def stand_ins(self) -> list[Any]:
        """The CPU, once for each device. That is enough to work out shapes, but not to compile."""
        jax.config.update("jax_platforms", "cpu")
        return jax.devices("cpu")[:1] * self.device_count

    def devices(self) -> list[Any]:
        """Compile-only devices. No accelerator is opened, even on a machine that has one."""
        is_gpu, topology = self.platform == "gpu", self.chip.topologies[self.size]
        if not self.has_compiler():
            raise StartupError(f"this needs the compiler in the `{self.extra}` extra")
        keep_libtpu_offline()
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)  # such devices cannot use it
        try:
            jax.devices()  # registers the plugins
            if is_gpu:
                found = get_topology_desc("h100", "cuda", target_config=_H100, topology=topology)
            else:
                found = get_topology_desc(f"{self.family}:{topology}", "tpu")
        except RuntimeError as error:
            raise StartupError(f"the compiler did not start: {first_line(error)}") from None
        return list(found.devices)[: self.device_count]
