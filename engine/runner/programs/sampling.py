"""The programs that draw tokens and keep the slots, as one device runs them inside `shard_map`."""

import jax
import jax.numpy as jnp
from jax import lax

from ....sampling.ops import verifier
from ....sampling.ops.blocks import pad_vocab
from ....sampling.ops.logprobs import TokenLogprobs
from ....sampling.ops.sampler import XLA_KERNELS, Sampled, advance, choose
from ....sampling.ops.state import SamplerState, count_tokens, write_slot
from ....sampling.rows import Logprobs
from ....sampling.shapes import Array, Float, Int
from ...distributed.sharding import all_gather_rows, shard_rows
from ...kernels.cpu.sampler import SAMPLER_KERNELS
from ...layers.linear.lora import with_slots
from ...models.decoder import Hidden
from ..input_batch import HELD
from ..layout import Leaves, ModelLayout
from .recent import Recent


class Sampling:
    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._limits = layout, layout.limits
        self._kernels = SAMPLER_KERNELS if layout.numerics.native else XLA_KERNELS
        # XLA would fuse a sum with whatever feeds it, which differs between sampling and scoring.
        self._unfused = lax.optimization_barrier if layout.numerics.batch_invariant else lambda x: x
        score = self._kernels.score
        self._kernels = self._kernels._replace(
            score=lambda *inputs: self._unfused(score(*self._unfused(inputs)))
        )

    def sample(
        self,
        weights: Leaves,
        hidden: Hidden,
        held: Float[Array, "slots hidden"],
        pairs: Int[Array, "rows 2"],
        grammar: Int[Array, "own_rows words"],
        state: SamplerState,
        recent: Recent,
    ) -> tuple[Sampled, SamplerState, Recent]:
        """Sample a token for each pair of an index into `hidden`, or `HELD`, and a slot."""
        slots, logits = pairs[:, 1], self._logits(weights, hidden, held, pairs)
        chosen = choose(logits, state, grammar, shard_rows(slots), self._kernels)
        sampled = jax.tree.map(all_gather_rows, chosen)
        recent = recent.write(slots, jnp.zeros_like(slots), sampled.tokens, where=True)
        return sampled, advance(state, slots, sampled.tokens), recent

    def verify(
        self,
        weights: Leaves,
        hidden: Hidden,
        held: Float[Array, "slots hidden"],
        rows: Int[Array, "rows 4"],
        grammar: Int[Array, "own_rows words"],
        state: SamplerState,
        recent: Recent,
    ) -> tuple[Sampled, SamplerState, Recent]:
        """`sample` with speculation. A row also counts its slot's drafts before and after it."""
        _, slots, depths, later = rows.T[:4]
        lengths, logits = state.rows.position[slots], self._logits(weights, hidden, held, rows)
        drafts = recent.drafts(slots, lengths, depths, self._limits.max_drafts)
        chosen = verifier.choose_after(
            shard_rows(drafts), logits, state, grammar, shard_rows(slots), self._kernels
        )
        sampled = jax.tree.map(all_gather_rows, chosen)
        tokens, state = verifier.accept(state, slots, drafts, sampled.tokens)
        last = verifier.ends_its_slot(drafts, tokens)
        recent = recent.write(slots, lengths + depths, tokens, where=last)
        rejected = recent.rejected.at[jnp.where(last, slots, self._limits.padding_slot)].set(later)
        return sampled._replace(tokens=tokens), state, recent._replace(rejected=rejected)

    def propose(
        self,
        ends: Leaves,
        head: Leaves,
        hidden: Hidden,
        rows: Int[Array, "rows 3"],
        state: SamplerState,
        recent: Recent,
    ) -> Recent:
        """Draw a draft for each index into the drafter's `hidden`, slot, and count of earlier ones.

        `ends` are the draft model's, or else the model's own, which its `head` uses.
        """
        return self.draw_drafts(ends, head, hidden, rows, state, recent, Logprobs.NONE)[0]

    def draw_drafts(
        self,
        ends: Leaves,
        head: Leaves,
        hidden: Hidden,
        rows: Int[Array, "rows 3"],
        state: SamplerState,
        recent: Recent,
        logprobs: Logprobs,
    ) -> tuple[Recent, Float[Array, "rows"]]:
        """`propose`, which also returns the drafter's logprob of each draft."""
        layout, (indexes, slots, depths) = self._layout, rows.T
        x, num_valid = hidden[indexes], self._count_valid(slots)
        if layout.head is not None:
            logits = layout.head.module(head).logits(x, layout.embed_and_head(ends), num_valid)
        else:
            assert layout.draft is not None
            # Models with one tokenizer may pad their vocabularies differently.
            size = layout.arch.vocab_size
            logits = layout.draft.embed_and_head(ends).logits(x, num_valid)[:, :size]
            logits = jnp.pad(
                logits, ((0, 0), (0, size - logits.shape[1])), constant_values=-jnp.inf
            )
        lengths = state.rows.position[slots]
        drafts = shard_rows(recent.drafts(slots, lengths, depths, self._limits.max_drafts))
        drawn = verifier.propose(drafts, logits, state, shard_rows(slots), self._kernels, logprobs)
        tokens, scores = all_gather_rows(drawn.tokens), all_gather_rows(drawn.logprobs)
        return recent.write(slots, lengths + depths, tokens, where=True), scores

    def guess(self, rows: Int[Array, "rows 3+2k"], lengths: Array, recent: Recent) -> Recent:
        """Take the host's drafts. A row is a position, a slot, and the ids guessed from there on.

        The first few guesses may be for places that the sampler has filled since.
        """
        slots, positions = rows[:, 1:2], rows[:, :1] + jnp.arange(rows.shape[1] - 2)
        depths = positions - lengths[slots]
        is_draft = (depths >= 0) & (depths < self._limits.max_drafts)
        return recent.write(slots, positions, rows[:, 2:], where=is_draft)

    def score_prompt(
        self, weights: Leaves, hidden: Hidden, pairs: Int[Array, "rows 2"]
    ) -> TokenLogprobs:
        """Prompt logprobs, for each pair of an index into `hidden` and the token that follows."""
        logits = self._head(weights, hidden[pairs[:, 0]], pairs, jnp.int32(len(pairs)))
        scores = self._kernels.score(pad_vocab(logits), shard_rows(pairs[:, 1]))
        return jax.tree.map(all_gather_rows, scores)

    def hold(self, hidden: Hidden, pairs: Int[Array, "rows 2"], held: Array) -> Array:
        """Keep a row of `hidden` in a slot, for each pair of its index and that slot."""
        return held.at[pairs[:, 1]].set(hidden[pairs[:, 0]])

    def admit(
        self, packed: Array, page_tables: list[Array], state: SamplerState
    ) -> tuple[list[Array], SamplerState]:
        """Give a slot to a sequence. `packed` is the slot, each table's pages, its sampler row."""
        end = 1 + sum(table.shape[1] for table in page_tables)
        return self.set_pages(packed[:end], page_tables), write_slot(state, packed[0], packed[end:])

    def set_pages(self, packed: Array, page_tables: list[Array]) -> list[Array]:
        """`packed` is a slot, then its pages in each table."""
        width = self._limits.pages_for(self._limits.max_model_len)
        pages = packed[1:].reshape(len(page_tables), width)
        return [table.at[packed[0]].set(own) for table, own in zip(page_tables, pages, strict=True)]

    def recount(self, packed: Array, state: SamplerState) -> SamplerState:
        """Add earlier output to a slot's penalty counts. `packed` is the slot, then the tokens."""
        return count_tokens(state, packed[0], packed[1:])

    def _logits(self, weights: Leaves, hidden: Hidden, held: Array, rows: Array) -> Array:
        x = jnp.where(rows[:, :1] == HELD, held[rows[:, 1]], hidden[rows[:, 0]])
        return self._head(weights, x, rows, self._count_valid(rows[:, 1]))

    def _head(self, weights: Leaves, x: Array, rows: Array, num_valid: Array) -> Array:
        adapter_slots = rows[:, -1] if self._limits.adapter_slots else None
        ends = with_slots(self._layout.embed_and_head(weights), adapter_slots)
        return self._unfused(ends.logits(self._unfused(x), num_valid))

    def _count_valid(self, slots: Array) -> Array:
        return (slots != self._limits.padding_slot).sum(dtype=jnp.int32)
