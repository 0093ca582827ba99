"""The lookup, against a search of every position."""

import random

import pytest

from tokenloom.engine.speculation.ngram import PIECE, Lookup, Match, PromptIndex


def common_ending(tokens, position, ending):
    length = 0
    while length < position and tokens[position - 1 - length] == ending[-1 - length]:
        length += 1
    return length


def best_match(tokens, shortest, longest):
    """The longest match, and of those the latest."""
    lengths = ((min(common_ending(tokens, p, tokens), longest), p) for p in range(1, len(tokens)))
    length, position = max(lengths, default=(0, 0))
    return Match(position, length) if length >= shortest else None


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (1, 4), (2, 3), (3, 8)])
def test_a_match_is_true_and_nearly_always_the_longest(shortest, longest):
    rng, checked, lost = random.Random(longest), 0, 0
    for _ in range(40):
        words = rng.sample(range(200_000), rng.choice([2, 5, 30]))
        tokens = rng.choices([0, *words], k=rng.randint(1, 60))
        shared = PromptIndex(list(tokens), shortest, longest)
        lookup = Lookup(shared, 200)
        for _ in range(15):
            tokens += rng.choices([0, *words], k=rng.choice([0, 1, 1, 2, 9]))
            expected, followed = best_match(tokens, shortest, longest), lookup.follow(tokens)
            if followed:
                assert shortest <= followed.length
                assert followed.length <= common_ending(tokens, followed.position, tokens)
            # Another choice that has not followed a match also takes the latest of the longest.
            fresh = Lookup(shared, 200).follow(tokens)
            as_long = (followed and min(followed.length, longest)) == (expected and expected.length)
            checked, lost = checked + 1, lost + (fresh != expected or not as_long)
    assert lost < checked / 50  # n-grams may share a slot


def test_a_copy_keeps_to_its_source_through_a_repeated_phrase():
    prompt = [1, 2, 3, 7, 8, 4, 5, 7, 8, 6]
    lookup = Lookup(PromptIndex(prompt, 1, 2), 10)
    match, guessed = lookup.follow([*prompt, 1, 2]), []
    for _ in range(5):
        guessed.append(lookup.next_token(match, guessed))
        match = lookup.advance(match, guessed)
    assert guessed == [3, 7, 8, 4, 5]


def test_a_long_prompt_is_indexed_a_piece_at_a_time_from_its_end():
    prompt = list(range(100_000))
    shared = PromptIndex(prompt, 1, 4)
    late, early = [*prompt, *prompt[99_000:99_004]], [*prompt, *prompt[500:504]]
    assert Lookup(shared, 10).follow(late) == Match(99_004, 4)
    lookup = Lookup(shared, 10)
    found = [lookup.follow(early) for _ in range(len(prompt) // PIECE)]
    assert found == [None] * (len(found) - 1) + [Match(504, 4)]
