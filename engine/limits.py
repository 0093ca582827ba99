"""The sizes that the scheduler keeps to and the compiled programs are built for."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

RESERVED_PAGE = 0  # padding tokens write here, and no sequence is given it
ENTRIES_PER_REQUEST = 3  # of recurrent state: its own, and the snapshots that it usually leaves
SPARE_ONE_IN = 4  # the share of the entries that drafts may hold, however few there are


class Table(NamedTuple):
    """A page table: for each sequence, the pages of a group of layers that have the same window."""

    pool: int  # the index of the pool that its pages come from
    window: int | None = None

    def first_page(self, position: int, page_size: int) -> int:
        """The first page that the token at this position attends to."""
        return max(position - self.window + 1, 0) // page_size if self.window else 0

    def most_pages(self, length: int, chunk: int, page_size: int) -> int:
        """The most that a sequence holds on its way to `length`, at `chunk` tokens a step."""
        pages = -(-length // page_size)
        return min(pages, -(-(self.window + chunk - 2) // page_size) + 1) if self.window else pages


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_model_len: int  # never more than the pools hold, so a lone request always fits
    max_num_seqs: int  # at most `max_num_batched_tokens`, so all running sequences fit a step
    max_num_batched_tokens: int
    page_size: int
    pool_sizes: tuple[int, ...]  # in pages, not counting each pool's reserved one
    tables: tuple[Table, ...] = (Table(0),)
    state_entries: int = 0  # of recurrent state, not counting the reserved one; 0 or at least 2
    rotary_switch: int | None = None  # as in `Architecture`
    max_drafts: int = 0  # of one row in one step; 0 with no speculation
    adapter_slots: int = 0  # how many LoRA adapters one step can use
    token_buckets: tuple[int, ...]
    row_buckets: tuple[int, ...]
    prompt_logprobs_rows: int  # how many are computed at a time

    @property
    def padding_slot(self) -> int:
        """The extra slot that padding rows read and write."""
        return self.max_num_seqs

    @property
    def slot_buckets(self) -> tuple[int, ...]:
        """The row buckets that serve one row for each slot. The larger ones are for drafts."""
        return self.row_buckets[: bisect_left(self.row_buckets, self.max_num_seqs) + 1]

    @property
    def spare_entries(self) -> int:
        """The most entries of recurrent state that drafts hold, since each may evict a snapshot."""
        surplus = self.state_entries - ENTRIES_PER_REQUEST * self.max_num_seqs
        return max(surplus, self.state_entries // SPARE_ONE_IN, self.max_drafts)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def requests_at(self, length: int) -> int:
        """How many sequences of this length the cache holds as they decode, whatever the slots."""
        needs = pages_by_pool(self.tables, length, 1, self.page_size)
        counts = [size // need for size, need in zip(self.pool_sizes, needs, strict=True)]
        return min(counts + [self.state_entries] * bool(self.state_entries))


def pages_by_pool(tables: tuple[Table, ...], length: int, chunk: int, page_size: int) -> list[int]:
    """The most pages that one sequence holds in each pool."""
    needs = [0] * len({table.pool for table in tables})
    for table in tables:
        needs[table.pool] += table.most_pages(length, chunk, page_size)
    return needs
