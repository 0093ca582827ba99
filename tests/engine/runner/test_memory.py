import json
import os

import pytest

from tokenloom.engine.config import EngineConfig
from tokenloom.engine.models.registry import identify
from tokenloom.engine.runner.memory import choose_limits, set_gpu_share
from tokenloom.engine.tools.plan.targets import Target


@pytest.mark.parametrize("target", ["h100", "v5p-8"])
def test_the_cache_follows_gpu_memory_utilization(target, byte_model, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    _, arch = identify(json.loads((byte_model / "config.json").read_text()))
    chip, weights, page = Target.named(target), 10**10, 10**9
    total = 85e9 if target == "h100" else chip.memory
    for share in 0.3, 0.6, 0.95:
        set_gpu_share(config := EngineConfig(model="m", gpu_memory_utilization=share))
        sizes = {"weight_bytes": weights, "page_bytes": page, "free": chip.memory}
        limits = choose_limits(config, arch, chip.platform, native=False, devices=1, **sizes)
        assert (share - 0.15) * total < weights + limits.num_pages * page < share * total
