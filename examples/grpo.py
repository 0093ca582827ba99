"""GRPO in one process: a tiny Llama in Flax learns to count, and tokenloom makes its rollouts.

Run it with `python examples/grpo.py`. It downloads nothing, and takes under a minute on a CPU.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams

VOCAB, HIDDEN, HEADS, LAYERS = 16, 64, 4, 2
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 2 * HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
}
GROUP, TOKENS, CLIP = 8, 6, 0.2


# The modules have transformers' names, so that `weights_of` has little to do.
def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def rotate(x: jax.Array) -> jax.Array:
    """Applies RoPE to [batch, tokens, heads, size]."""
    size = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** -(jnp.arange(0, size, 2) / size)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.input_layernorm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.self_attn = nnx.Dict({f"{x}_proj": linear(HIDDEN, HIDDEN, rngs) for x in "qkvo"})
        self.post_attention_layernorm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.mlp = nnx.Dict(
            gate_proj=linear(HIDDEN, 2 * HIDDEN, rngs),
            up_proj=linear(HIDDEN, 2 * HIDDEN, rngs),
            down_proj=linear(2 * HIDDEN, HIDDEN, rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        h, attention, mlp = self.input_layernorm(x), self.self_attn, self.mlp
        q, k, v = (attention[f"{n}_proj"](h).reshape(*x.shape[:2], HEADS, -1) for n in "qkv")
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += attention["o_proj"](attended.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + mlp["down_proj"](nnx.silu(mlp["gate_proj"](h)) * mlp["up_proj"](h))


class Llama(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed_tokens = nnx.Embed(VOCAB, HIDDEN, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(LAYERS)])
        self.norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.lm_head = linear(HIDDEN, VOCAB, rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))


def weights_of(model: Llama) -> dict[str, jax.Array]:
    """Flax keeps a matrix as [inputs, outputs], and transformers the other way round."""
    weights = {}
    for (*module, kind), param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name = ".".join(map(str, module if module == ["lm_head"] else ["model", *module]))
        weights[f"{name}.weight"] = param[...].T if kind == "kernel" else param[...]
    return weights


@nnx.jit
def train_step(
    model: Llama, optimizer: Any, ids: jax.Array, sampled: jax.Array, advantages: jax.Array
) -> jax.Array:
    """Returns how far the trainer's logprobs were from those that the engine `sampled` with."""

    def loss(model: Llama) -> tuple[jax.Array, jax.Array]:
        logprobs = -optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:])
        ratio = jnp.exp(logprobs - sampled)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        return -gain.mean(), jnp.abs(logprobs - sampled).max()

    gradients, gap = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return gap


def train(steps: int = 60) -> list[tuple[float, float]]:
    """Returns each step's mean reward, and its largest gap in a logprob."""
    model, history = Llama(nnx.Rngs(0)), []
    optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)
    params = SamplingParams(n=GROUP, max_tokens=TOKENS, top_logprobs=0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        llm = LLM(folder, load_format="dummy", dtype="float32", kv_cache_tokens=2048, seed=0)
    with llm:
        for step in range(steps):
            llm.update_weights(weights_of(model))
            results = llm.generate([[first] for first in range(VOCAB)], params)
            choices = [(each.prompt_token_ids, one) for each in results for one in each.choices]
            ids = np.array([prompt + choice.token_ids for prompt, choice in choices])
            sampled = np.array([[x.logprob for x in each.logprobs or ()] for _, each in choices])

            # The reward is the share of tokens that are one more than the token before them.
            rewards = (np.diff(ids) % VOCAB == 1).mean(axis=1).reshape(-1, GROUP)
            advantages = rewards - rewards.mean(axis=1, keepdims=True)
            advantages /= rewards.std(axis=1, keepdims=True) + 1e-4
            gap = train_step(model, optimizer, ids, sampled, advantages.reshape(-1, 1))
            history.append((float(rewards.mean()), float(gap)))
            if step % 10 == 0 or step == steps - 1:
                print(f"step {step:2}  reward {rewards.mean():.2f}  logprob gap {gap:.0e}")
    return history


if __name__ == "__main__":
    train()
