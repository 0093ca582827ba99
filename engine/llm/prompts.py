"""Takes prompts in the forms that transformers' tokenizers and chat templates return."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from ...sampling.checks import check_list
from ...sampling.errors import invalid, refuse

Prompt = str | Sequence[int] | Mapping[str, Any]
Prompts = Prompt | Sequence[Prompt]


def list_prompts(prompts: Any) -> list[Any]:
    """One text or list of ids for each prompt. The input processor checks those."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping):
        return _unpadded_rows("prompts", prompts)
    entries = check_list("prompts", _plain(prompts))
    if entries and all(isinstance(each, Integral) for each in entries):
        return [entries]
    return [_one_prompt(f"prompts[{index}]", each) for index, each in enumerate(entries)]


def _one_prompt(field: str, prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        rows = _unpadded_rows(field, prompt)
    elif getattr(prompt, "ndim", 1) == 2:  # `return_tensors` makes a batch of one
        rows = prompt
    else:
        return prompt
    if len(rows) != 1:
        raise invalid(field, f" holds {len(rows)} prompts; pass a batch by itself, not in a list")
    return rows[0]


def _unpadded_rows(field: str, encoding: Mapping[str, Any]) -> list[Any]:
    if "input_ids" not in encoding:
        hint = "; for messages, call chat" if "role" in encoding else ""
        raise invalid(field, f" is a mapping with no input_ids{hint}")
    ids, mask = (_plain(encoding.get(key)) for key in ("input_ids", "attention_mask"))
    ids = check_list(f"{field}.input_ids", ids)
    is_batch = bool(ids) and not isinstance(ids[0], Integral)
    if mask is None:
        return list(ids) if is_batch else [ids]
    try:
        rows = zip(ids, mask, strict=True) if is_batch else [(ids, mask)]
        return [[token for token, kept in zip(*row, strict=True) if kept] for row in rows]
    except (TypeError, ValueError):
        raise refuse(f"{field}.attention_mask", "of the shape of input_ids", mask) from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
