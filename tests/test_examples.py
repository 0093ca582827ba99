import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.slow
@pytest.mark.optimised
def test_grpo_raises_the_reward_and_the_trainer_agrees_with_every_rollout(one_bucket):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo.py"))
    rewards, gaps = np.array(example["train"]()).T
    assert rewards[:3].mean() < 0.15  # chance gives 1 in 16
    assert rewards[-3:].mean() > 0.45
    assert gaps.max() < 2e-3
