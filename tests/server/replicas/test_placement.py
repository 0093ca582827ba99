"""Which process and devices a replica gets."""

import pytest

from tokenloom.engine import StartupError
from tokenloom.engine.distributed.shares import Machine
from tokenloom.server.config import ReplicaConfig
from tokenloom.server.launch.engines import needs_processes
from tokenloom.server.replicas import placement
from tokenloom.server.replicas.placement import on_accelerators


@pytest.mark.parametrize(
    ("machine", "replicas", "size", "visible", "expected"),
    [
        (Machine("gpu", 8, 8), 2, None, None, ["0,1,2,3", "4,5,6,7"]),
        (Machine("gpu", 8, 8), 2, 1, None, ["0", "1"]),
        (Machine("gpu", 4, 4), 2, 2, "7,GPU-a,2,3", ["7,GPU-a", "2,3"]),
        (Machine("tpu", 8, 8), 3, None, None, ["0,1", "2,3", "4,5"]),
        (Machine("tpu", 8, 4), 2, 4, None, ["0,1", "2,3"]),  # a tpu7x chip is two devices
    ],
)
def test_replicas_get_devices_of_their_own(monkeypatch, machine, replicas, size, visible, expected):
    name = "TPU_VISIBLE_CHIPS" if machine.platform == "tpu" else "CUDA_VISIBLE_DEVICES"
    monkeypatch.setenv(name, visible or "")
    found = [each.variables for each in on_accelerators(machine, replicas, size)]
    assert [own[name] for own in found] == expected
    if machine.platform == "tpu":
        assert len({own["TPU_PROCESS_PORT"] for own in found}) == replicas


def test_too_few_devices_are_refused():
    with pytest.raises(StartupError, match="3 replicas need 12 GPU chips, and there are 8"):
        on_accelerators(Machine("gpu", 8, 8), 3, 4)


@pytest.mark.parametrize(
    ("chip", "platforms", "flags", "expected"),
    [
        ("tpu", "", {}, True),
        ("gpu", "", {}, True),
        ("gpu", "cuda,cpu", {}, True),
        ("gpu", "cpu", {}, False),
        ("gpu", "", {"engine_process": False}, False),
        ("cpu", "", {}, False),
        ("cpu", "", {"engine_process": True}, True),
        ("cpu", "", {"data_parallel_size": 2, "engine_process": False}, True),
    ],
)
def test_on_an_accelerator_the_engine_has_its_own_process_by_default(
    monkeypatch, chip, platforms, flags, expected
):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(placement, "has_tpu", lambda: chip == "tpu")
    monkeypatch.setattr(placement, "find_spec", {"jax_plugins": chip == "gpu" or None}.get)
    assert needs_processes(ReplicaConfig(**flags)) == expected
