"""Which replica gets a request, and which process and devices a replica gets."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tokenloom.engine import StartupError
from tokenloom.engine.distributed.shares import Machine
from tokenloom.server.config import ReplicaConfig
from tokenloom.server.launch.engines import needs_processes
from tokenloom.server.replicas import placement
from tokenloom.server.replicas.placement import on_accelerators
from tokenloom.server.replicas.router import Router

PAGE, SYSTEM = 4, [7] * 40


def route(router, prompt, loads, salt=None, lora=None):
    request = SimpleNamespace(prompt=prompt, lora=lora, params=SimpleNamespace(cache_salt=salt))
    return router.choose(router.page_hashes(request), loads)


def test_a_shared_system_prompt_spreads_and_each_conversation_stays():
    rng, router, loads = (
        random.Random(0),
        Router(PAGE, 10_000, 32),
        Counter(dict.fromkeys("abcd", 0)),
    )
    prompts = [SYSTEM + rng.choices(range(99), k=9) for _ in range(64)]
    homes = []
    for prompt in prompts:
        homes.append(route(router, prompt, loads))
        loads[homes[-1]] += 1
    assert max(loads.values()) - min(loads.values()) <= 2
    for _ in range(5):
        for prompt, home in zip(prompts, homes, strict=True):
            prompt += rng.choices(range(99), k=9)
            assert route(router, prompt, {name: rng.randint(10, 22) for name in loads}) == home


def test_a_conversation_leaves_a_replica_that_is_far_busier():
    router = Router(PAGE, 100, 32)
    assert route(router, SYSTEM, {"a": 0, "b": 1}) == "a"
    assert route(router, SYSTEM + [1] * 8, {"a": 40, "b": 1}) == "b"


@pytest.mark.parametrize("other", [{"salt": "x"}, {"lora": "x"}])
def test_prefixes_that_the_cache_keeps_apart_draw_nothing(other):
    router = Router(PAGE, 100, 32)
    route(router, SYSTEM, {"a": 0, "b": 1})
    assert route(router, SYSTEM, {"a": 1, "b": 0}, **other) == "b"
    assert route(router, SYSTEM, {"a": 1, "b": 0}) == "a"


def test_it_remembers_no_more_than_a_cache_holds():
    router = Router(PAGE, 20, 32)
    for prompt in SYSTEM, [1] * 40, [2] * 40:
        route(router, prompt, {"a": 0})
    assert route(router, SYSTEM, {"a": 1, "b": 0}) == "b"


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
