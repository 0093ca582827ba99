"""LongRoPE gives a whole sequence other frequencies once it is longer than the switch."""

from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    each_path_xla_slow,
    greedy,
    random_prompts,
)
from tests.families.llama_like import ROTARY_SWITCH
from tests.reference import Reference, check_entry
from tokenloom.engine import LLM


def check_each_token(reference, result):
    """A token follows from a forward pass over all those before it, and no more."""
    prompt = result.prompt_token_ids
    for choice in result.choices:
        assert choice.token_ids, choice.error
        for index, entry in enumerate(choice.logprobs):
            check_entry(entry, reference.logprobs(prompt + choice.token_ids[:index])[-1])


@each_path_xla_slow
def test_short_long_and_crossing_sequences_match_transformers(backend, family_model, one_bucket):
    model = family_model("phi3")
    reference, (text,) = Reference(model), random_prompts(0, [ROTARY_SWITCH + 20])
    assert abs(reference.logits(text)[:40] - reference.logits(text[:40])).max() > 0.1

    with LLM(model, **SMALL, attention_backend=backend) as llm:
        # They share a prefix, whose pages hold other keys in a long sequence than in a short one.
        prompts = [text[: ROTARY_SWITCH + extra] for extra in (-40, 20, -3, 0, 1, -30)]
        for result in llm.generate(prompts, greedy(6)):
            check_each_token(reference, result)
        for length in ROTARY_SWITCH - 20, ROTARY_SWITCH + 10:
            (result,) = llm.generate([text[:length]], greedy(2))
            assert result.cached_tokens > length - 8
            check_each_token(reference, result)

        sampled = greedy(5, n=2, temperature=1, seed=0, prompt_logprobs=1)
        for result in llm.generate([text[: ROTARY_SWITCH - 2], text], sampled):
            check_each_token(reference, result)
            rows = reference.logprobs(result.prompt_token_ids)[:-1]
            for entry, row in zip(result.prompt_logprobs[1:], rows, strict=True):
                check_entry(entry, row)
        assert_nothing_is_held(llm)
