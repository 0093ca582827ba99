"""Checks that a draft model means the same as its target by each token id."""

import re

from ...errors import StartupError
from ...tokenizer.tokenizer import Tokenizer
from ..checkpoint import Checkpoint

# Releases of one tokenizer renumber these as they put some to use, as Llama 3.1 did.
_PLACEHOLDER = re.compile(r"reserved|unused|placeholder|dummy|special_\d", re.IGNORECASE)


def check_same_ids(draft: Checkpoint, target: Checkpoint) -> None:
    """Either side may have added tokens that the other lacks, and any padding of its embeddings."""
    own, wanted = (Tokenizer.load(each.tokenizer_folder, None) for each in (draft, target))
    if own is None or wanted is None:
        if (size := draft.arch.vocab_size) != target.arch.vocab_size:
            raise StartupError(
                f"its vocab_size is {size:,} and the model's is {target.arch.vocab_size:,}, and "
                "only two tokenizers could show that their ids agree"
            )
        return
    ids = own.backend.get_vocab(), wanted.backend.get_vocab()
    added = own.backend.get_added_vocab() | wanted.backend.get_added_vocab()

    def differs(token: str) -> bool:
        here, there = (each.get(token) for each in ids)
        if token in added and (None in (here, there) or _PLACEHOLDER.search(token)):
            return False
        return here != there

    if different := list(filter(differs, ids[0] | ids[1])):
        token = min(different, key=lambda each: (ids[1].get(each, wanted.size), each))
        here, there = (f"id {each[token]}" if token in each else "no id" for each in ids)
        raise StartupError(
            f"its tokenizer differs from the model's in {len(different):,} tokens: {token!r} has "
            f"{here} in it, and {there} in the model's; choose one with the same tokenizer"
        )
