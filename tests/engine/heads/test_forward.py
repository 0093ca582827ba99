"""Our heads, loaded from checkpoints, against the forward passes of tests/heads/reference.py."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh

from tests.engine.helpers import needs_cpu_kernels, slow
from tests.heads import checkpoints
from tests.heads.checkpoints import IDS
from tests.heads.reference import draft
from tokenloom.engine.config import EngineConfig, Numerics
from tokenloom.engine.distributed.sharding import AXIS, REPLICATED, SHARDED
from tokenloom.engine.layers.rotary import rotary_cos_sin
from tokenloom.engine.layers.step import StepInputs
from tokenloom.engine.loader.assemble import load_group
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.loader.heads import open_head
from tokenloom.engine.models.tensors import weight_groups

pytestmark = needs_cpu_kernels

ROWS, PASSES = 16, 3
TOKENS = np.random.default_rng(0).integers(0, 371, ROWS - PASSES).tolist()
DRAFTED = torch.randperm(371, generator=torch.Generator().manual_seed(0))[:150].sort().values


class Causal(NamedTuple):
    """Stands in for the pages, for one whole sequence."""

    window: int | None
    keys: Any = None
    values: Any = None

    def write(self, keys, values):
        return self._replace(keys=keys, values=values)

    def attend(self, queries, sinks):
        group = queries.shape[1] // self.keys.shape[1]
        keys, values = (jnp.nan_to_num(x).repeat(group, axis=1) for x in (self.keys, self.values))
        distance = np.arange(ROWS)[:, None] - np.arange(ROWS)
        seen = (distance >= 0) & (distance < (self.window or ROWS))
        scores = jnp.where(seen, jnp.einsum("qhd,khd->hqk", queries, keys), -jnp.inf)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values), self


def draft_logits(model, speculation, reference, kernels, devices, **settings):
    """The logits of each draft pass: ours, and the reference's, whose drafts both follow."""
    speculation = speculation | {"num_speculative_tokens": PASSES}
    config = EngineConfig(model=str(model), speculative_config=speculation, **settings)
    numerics = Numerics("float32", "cpu", kernels=kernels)
    mesh = Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    target = Checkpoint(config)
    source = open_head(config, target)
    ends = load_group(target.reader(), target.arch, weight_groups(target.arch)[0], numerics, mesh)
    loaded = source.load(numerics, mesh)
    assert [(x.shape, x.dtype) for x in source.abstract(numerics, mesh).leaves] == [
        (x.shape, x.dtype) for x in loaded.leaves
    ]
    mixer = source.head.arch.layers[0].mixer

    def run(own, shared, tapped, results, ids, count):
        head, target_ends = loaded.structure.unflatten(own), ends.structure.unflatten(shared)
        positions = jnp.arange(ROWS)
        features = head.features(tapped, target_ends, count)
        features = jnp.where(positions[:, None] < len(TOKENS) - 1, features, results)
        step = StepInputs(count, positions, rotary_cos_sin(positions, mixer.rotary))
        x, _ = head(features, ids, target_ends, Causal(mixer.window), step)
        return x, head.logits(x, target_ends, count)

    specs = {"in_specs": (SHARDED, SHARDED, *[REPLICATED] * 4), "out_specs": (REPLICATED, SHARDED)}
    program = jax.jit(jax.shard_map(run, mesh=mesh, check_vma=False, **specs))
    streams = reference.target.streams(torch.tensor([TOKENS[:-1]]))
    drafts, expected = draft(reference, reference.features(streams), TOKENS, PASSES)
    tapped = [np.pad(streams[tap][0], ((0, PASSES + 1), (0, 0))) for tap in source.head.taps]
    ids, found = np.array([*TOKENS[1:], *drafts, 0], np.int32), []
    results = np.zeros((ROWS, source.head.arch.hidden_size), np.float32)
    for count in range(len(TOKENS) - 1, ROWS - 1):
        inputs = loaded.leaves, ends.leaves, tapped, results, ids, np.int32(count)
        x, logits = jax.device_get(program(*inputs))
        results[count] = x[count - 1]
        found.append(logits[count - 1])
    return np.stack(found), expected.numpy()


@pytest.mark.parametrize(
    ("family", "stacked", "kernels", "devices"),
    [
        ("qwen3_5", True, "cpu", 1),
        slow("qwen3_5_moe", False, "cpu", 2),
        slow("qwen3_next", True, "xla", 4),
    ],
)
def test_mtp_matches_torch(tmp_path, caplog, family, stacked, kernels, devices):
    head = checkpoints.make_mtp(checkpoints.save_target(tmp_path, family))
    checkpoints.add_mtp(tmp_path, checkpoints.mtp_tensors(head, stacked))
    found, expected = draft_logits(tmp_path, {"method": "mtp"}, head, kernels, devices)
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert "no use for" not in caplog.text


@pytest.mark.slow
def test_mtp_in_int8_is_near_torch(tmp_path):
    head = checkpoints.make_mtp(checkpoints.save_target(tmp_path, "qwen3_5_text"))
    checkpoints.add_mtp(tmp_path, checkpoints.mtp_tensors(head))
    found, expected = draft_logits(tmp_path, {"method": "mtp"}, head, "cpu", 2, quantization="int8")
    assert 1e-3 < (found - expected).std() / expected.std() < 0.1


@pytest.mark.slow
def test_mtp_in_fp8_matches_torch_on_the_same_rounded_weights(tmp_path):
    head = checkpoints.make_mtp(checkpoints.save_target(tmp_path, "qwen3_5_text"))
    checkpoints.add_mtp(tmp_path, checkpoints.in_fp8(tmp_path, checkpoints.mtp_tensors(head)))
    found, expected = draft_logits(tmp_path, {"method": "mtp"}, head, "xla", 2)
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Gemma scales its embeddings, which a head that shares them must not."""
    folder = tmp_path_factory.mktemp("target")
    return folder, checkpoints.save_target(folder, "gemma2", num_hidden_layers=8, layer_types=None)


_SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 5}
_NEWER = {"fc_norm": True, "norm_output": True}
# What the reference does, and then what its config.json says of that.
EAGLE3 = {
    "the authors'": ({"taps": (2, 4, 5)}, {}, {}),
    "SpecForge's, with stated layers and more norms": (
        {"taps": (1, 3, 8)} | _NEWER,
        {"attention_bias": True},
        {"eagle_config": {IDS: [0, 2, 7]}} | _NEWER,
    ),
    "speculators": (
        {"taps": (0, 3, 4, 7), "own_embeddings": True, "qk_norm": True}
        | {"norm_before_residual": True, "norm_before_fc": True},
        _SLIDING | {"model_type": "qwen3"},
        {"speculators": True, IDS: [0, 3, 4, 7], "norm_before_fc": True},
    ),
    "narrower than its target": (
        {"taps": (2, 4, 5), "own_embeddings": True},
        {"hidden_size": 44},
        {"target_hidden_size": 64},
    ),
    "with only the target's output, and its LM head": (
        {"taps": (), "drafted": None},
        {},
        {"eagle_config": {"use_aux_hidden_state": False}},
    ),
}


@pytest.mark.parametrize(
    ("name", "kernels", "devices"),
    [
        ("the authors'", "cpu", 1),
        slow("SpecForge's, with stated layers and more norms", "cpu", 2),
        slow("speculators", "xla", 4),
        slow("narrower than its target", "cpu", 4),
        slow("with only the target's output, and its LM head", "xla", 1),
    ],
)
def test_eagle3_matches_torch(target, tmp_path, caplog, name, kernels, devices):
    (model, target), (options, changes, config) = target, EAGLE3[name]
    layer = checkpoints.eagle3_layer(target, **changes)
    head = checkpoints.make_eagle3(target, layer, **{"drafted": DRAFTED} | options)
    checkpoints.save_eagle3(tmp_path, head, layer, **config)
    speculation = {"method": "eagle3", "model": str(tmp_path)}
    found, expected = draft_logits(model, speculation, head, kernels, devices)
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert "no use for" not in caplog.text
