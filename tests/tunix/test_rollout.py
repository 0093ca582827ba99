"""Tunix's own models and GRPO learner, on four CPU devices. `make test-tunix` runs these."""

import functools
from importlib import import_module

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh
from transformers import AutoConfig, AutoTokenizer

pytest.importorskip("tunix", reason="`make test-tunix` installs it")

from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from tests import families
from tests.reference import Reference
from tokenloom.engine.tunix import TokenloomRollout

pytestmark = pytest.mark.optimised
SETTINGS = {"dtype": "float32", "max_num_seqs": 16, "max_num_batched_tokens": 64}
PLAIN = {"attention_bias": False, "mlp_bias": False, "rope_parameters": {"rope_theta": 1e6}}
PLAIN |= {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64, "head_dim": 16}
PLAIN |= {"use_sliding_window": False, "tie_word_embeddings": False, "intermediate_size": 96}
PLAIN |= {"moe_intermediate_size": 96, "mlp_only_layers": [], "norm_topk_prob": True}
PLAIN |= {"decoder_sparse_step": 1, "vocab_size": 352}


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[4:]).reshape(2, 2), ("fsdp", "tp"))


def load_actor(folder, package, mesh):
    """Tunix's own loader reads the checkpoint."""
    own = AutoConfig.from_pretrained(folder)
    experts = {}
    if own.model_type == "qwen3_moe":
        experts = {"num_experts": own.num_experts, "num_experts_per_tok": own.num_experts_per_tok}
    config = import_module(f"tunix.models.{package}.model").ModelConfig(
        num_layers=own.num_hidden_layers,
        vocab_size=own.vocab_size,
        embed_dim=64,
        hidden_dim=96,
        num_heads=4,
        head_dim=16,
        num_kv_heads=2,
        rope_theta=1_000_000,  # which its Qwen3 uses whatever this says
        norm_eps=own.rms_norm_eps,
        **experts,
    )
    load = import_module(f"tunix.models.{package}.params").create_model_from_safe_tensors
    return load(str(folder), config, mesh, dtype=np.float32)


@pytest.mark.parametrize(
    ("family", "package"),
    [("llama", "llama3"), ("qwen2", "qwen2"), ("qwen3", "qwen3"), ("qwen3_moe", "qwen3")],
)
def test_the_engine_samples_from_the_actor(family, package, byte_model, mesh, one_bucket, tmp_path):
    folder = families.save(tmp_path, family, byte_model, **PLAIN)
    config = RolloutConfig(12, temperature=1.0, max_prompt_length=16, return_logprobs=True)
    with mesh:
        rollout = TokenloomRollout(
            model=str(folder),
            rollout_actor=load_actor(folder, package, mesh),
            tokenizer=TokenizerAdapter(AutoTokenizer.from_pretrained(folder)),
            mesh=mesh,
            rollout_config=config,
            **SETTINGS,
        )
        output = rollout.generate(["the quick brown fox"] * 2, config)
    assert set(rollout.llm._engine.layout.mesh.devices.flat) <= set(mesh.devices.flat)
    rollout.llm.close()
    assert output.tokens[0].tolist() != output.tokens[1].tolist()
    reference = Reference(folder)
    prompt = reference.tokenizer.encode("the quick brown fox")
    assert (
        output.left_padded_prompt_tokens[0].tolist()
        == [rollout.pad_id()] * (16 - len(prompt)) + prompt
    )
    for tokens, logprobs in zip(output.tokens, output.logprobs, strict=True):
        rows = reference.logprobs([*prompt, *tokens])[len(prompt) - 1 : -1]
        np.testing.assert_allclose(logprobs, rows[range(len(tokens)), tokens], atol=2e-3)


def test_tunixs_grpo_learner_raises_the_reward(byte_model, mesh, tmp_path):
    def spaces(prompts, completions, **_):
        rewards.append([text.count(" ") for text in completions])
        return rewards[-1]

    folder, rewards, steps = families.save(tmp_path, "qwen3", byte_model, **PLAIN), [], 12
    roles = rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT
    cluster = rl_cluster.RLCluster(
        actor=load_actor(folder, "qwen3", mesh),
        reference=load_actor(folder, "qwen3", mesh),
        tokenizer=AutoTokenizer.from_pretrained(folder),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(roles, mesh),
            rollout_engine=functools.partial(TokenloomRollout, model=str(folder), **SETTINGS),
            offload_to_cpu=False,
            training_config=rl_cluster.RLTrainingConfig(
                actor_optimizer=optax.adam(1e-2), eval_every_n_steps=999, max_steps=2 * steps
            ),
            rollout_config=RolloutConfig(
                8, temperature=1.0, max_prompt_length=16, seed=jax.random.key(0)
            ),
        ),
    )
    config = GRPOConfig(num_generations=8, num_iterations=2, beta=0.01)
    learner = GRPOLearner(rl_cluster=cluster, reward_fns=spaces, algo_config=config)
    learner.train([{"prompts": np.array(["the fox", "one two", "a list", "the dog"])}] * steps)

    rollout = cluster.rollout
    assert len(rewards) == steps
    assert rollout.llm.weight_version == steps + 1
    assert np.mean(rewards[-2:]) > np.mean(rewards[:2]) + 2
    # The engine holds what the actor has learnt.
    prompts, completions = np.array([[0, 0, 70, 80]] * 2), np.array([[90, 40, 0], [50, 60, 99]])
    with mesh:
        actor = nnx.split(cluster.actor_trainer.model)
        expected = common.compute_per_token_logps(*actor, prompts, completions, 0, 0)
    found = rollout.get_per_token_logps(prompts, completions)
    np.testing.assert_allclose(found, np.where(completions, expected, 0), atol=2e-3)
    rollout.llm.close()
