"""The sizes that the scheduler keeps to and the compiled programs are built for."""

from dataclasses import dataclass

RESERVED_PAGE = 0  # takes the writes of padding tokens, and is never handed out


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int  # never more than the pool holds, so a lone request always fits
    slots: int  # never more than `step_tokens`, so every running request decodes in every step
    step_tokens: int
    page_size: int
    pages: int  # not counting the reserved one
    token_buckets: tuple[int, ...]
    row_buckets: tuple[int, ...]
    score_rows: int  # prompt tokens scored at a time

    @property
    def spare_slot(self) -> int:
        """Where padding rows read and write."""
        return self.slots

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
