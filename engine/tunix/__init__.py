"""The engine as a rollout worker for Tunix. Only this package imports it."""

# Tunix pins older packages than the others need, so it is not installed for the type checker.
# pyright: reportMissingImports=false

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from ...sampling import SamplingParams
from ..errors import GenerationError
from ..kernels.tiling import next_power_of_2
from ..llm import LLM
from ..results import Choice, Result
from .weights import to_transformers

__all__ = ["TokenloomRollout"]


class TokenloomRollout(BaseRollout):
    """Give Tunix `rollout_engine=functools.partial(TokenloomRollout, model=..., **settings)`.

    `model` and `settings` are those of `LLM`. Only its config and tokenizer are read, since the
    weights are the actor's. `to_transformers` turns the actor's `nnx.State` into what
    `LLM.update_weights` takes.
    """

    def __init__(
        self,
        *,
        model: str,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        to_transformers: Callable[[Any], Mapping[str, Any]] = to_transformers,
        **settings: Any,
    ) -> None:
        config, self._tokenizer, self._to_transformers = rollout_config, tokenizer, to_transformers
        defaults = {
            "load_format": "dummy",
            "generation_config": "none",
            "devices": mesh.local_devices,
            "dtype": config.data_type and jnp.dtype(config.data_type).name,
            "tensor_parallel_size": max(config.tensor_parallel_size, 0) or None,
            "max_model_len": config.max_prompt_length + config.max_tokens_to_generate,
        }
        with ThreadPoolExecutor(1) as thread:  # this one may be inside Tunix's `with mesh`
            self.llm = thread.submit(LLM, model, **defaults | settings).result()
        # It is read at the first call, since Tunix restores its checkpoint after making this.
        self._unread_actor: nnx.Module | None = rollout_actor
        self._seeds = np.random.default_rng(_entropy(config.seed))

    def generate(
        self, prompts: list[str], rollout_config: RolloutConfig, **options: Any
    ) -> RolloutOutput:
        """`options` are fields of `SamplingParams`. The logprobs are those that were drawn from."""
        config, ids = rollout_config, [self._tokenize(prompt) for prompt in prompts]
        common = {
            "max_tokens": config.max_tokens_to_generate,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": config.top_k,
            "ignore_eos": True,
            "stop_token_ids": config.eos_tokens or [self.eos_id()],
            "top_logprobs": 0 if config.return_logprobs else None,
            "logprobs_mode": "processed_logprobs",
        }
        # Tunix repeats a prompt for each member of its group, so each needs its own seed.
        seeds = self._seeds.integers(2**63, size=len(ids)).tolist()
        params = [SamplingParams(**common | {"seed": seed} | options) for seed in seeds]
        choices = [_only_choice(result) for result in self._generate(ids, params)]
        longest = max(map(len, ids))
        width = config.max_prompt_length
        width = width if longest <= width else next_power_of_2(longest)
        logprobs = [np.array([e.logprob for e in c.logprobs or ()], np.float32) for c in choices]
        return RolloutOutput(
            text=[choice.text for choice in choices],
            logits=None,
            tokens=[np.array(choice.token_ids, np.int32) for choice in choices],
            left_padded_prompt_tokens=np.array(
                [[self.pad_id()] * (width - len(own)) + own for own in ids], np.int32
            ),
            logprobs=logprobs if config.return_logprobs else None,
        )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """The completions' logprobs at temperature 1, as in Tunix's own rollout. Padding gets 0."""
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        is_real, texts = completions != self.pad_id(), []
        for prompt, completion, real in zip(prompts, completions, is_real, strict=True):
            texts.append([*prompt[prompt != self.pad_id()], *completion[real]])
        results = self._generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        logprobs = np.zeros(completions.shape, np.float32)
        for row, real, result in zip(logprobs, is_real, results, strict=True):
            _only_choice(result)
            scored: Any = result.prompt_logprobs
            row[real] = [entry.logprob for entry in scored[len(scored) - real.sum() :]]
        return jnp.asarray(logprobs)

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        self.llm.update_weights(self._to_transformers(params))
        self._unread_actor = None

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """There is no Flax model. Given the actor, Tunix would think that no update is needed."""

    def _generate(self, prompts: list[list[int]], params: Any) -> list[Result]:
        if self._unread_actor is not None:
            self.update_params(nnx.state(self._unread_actor, nnx.Param))
        return self.llm.generate(prompts, params, use_tqdm=False)

    def _tokenize(self, prompt: str) -> list[int]:
        """As Tunix's own sampler does, so that the prompts are the same whichever serves."""
        bos = [bos_id] if (bos_id := self._tokenizer.bos_id()) else []
        return list(self._tokenizer.dedup_bos_ids(bos + self._tokenizer.encode(str(prompt))))


def _entropy(seed: Any) -> Any:
    """Tunix's seed is None, an integer, or a JAX key in either of its forms."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return None if seed is None else np.asarray(seed).tolist()


def _only_choice(result: Result) -> Choice:
    """A trainer must not learn from a reply that failed."""
    (choice,) = result.choices
    if choice.error is not None:
        raise GenerationError(choice.error)
    return choice
