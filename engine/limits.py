"""The sizes that the scheduler keeps to and the compiled programs are built for."""

from dataclasses import dataclass

RESERVED_PAGE = 0  # padding tokens write here, and no sequence is given it


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_model_len: int  # never more than the pool holds, so a lone request always fits
    max_num_seqs: int  # at most `max_num_batched_tokens`, so all running sequences fit a step
    max_num_batched_tokens: int
    page_size: int
    num_pages: int  # not counting the reserved one
    token_buckets: tuple[int, ...]
    row_buckets: tuple[int, ...]
    prompt_logprobs_rows: int  # how many are computed at a time

    @property
    def padding_slot(self) -> int:
        """The extra slot that padding rows read and write."""
        return self.max_num_seqs

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
