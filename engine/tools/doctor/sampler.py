"""Checks the sampler against a reference that sorts, in NumPy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ....sampling import SamplingParams, make_state, sample
from .finding import Check, Finding

VOCAB = 32_003
PROMPT = list(range(0, VOCAB, 3))
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_k": 300, "top_p": 0.8},
    {"temperature": 2.0, "top_p": 0.9},
    {"min_p": 0.05, "repetition_penalty": 1.5},
    {"logit_bias": {3: 20.0, 4: 19.0}, "top_k": 40},
]


def _expected_probabilities(
    logits: np.ndarray, permitted: np.ndarray, options: dict[str, Any]
) -> np.ndarray:
    row, penalty = logits.astype(np.float64), options.get("repetition_penalty", 1)
    row[PROMPT] = np.where(row[PROMPT] > 0, row[PROMPT] / penalty, row[PROMPT] * penalty)
    for token, amount in options.get("logit_bias", {}).items():
        row[token] += amount
    weights = np.exp((row - row.max()) / options.get("temperature", 1)) * permitted
    order = np.argsort(-weights)
    weights[order[options.get("top_k", VOCAB) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= options.get("top_p", 2) * weights.sum()]] = 0
    weights[weights < options.get("min_p", 0) * weights.max()] = 0
    return weights / weights.sum()


def _check_logprobs() -> Finding:
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (len(OPTIONS), VOCAB)).astype(np.float32)
    grammar = rng.integers(-(2**31), 2**31, (len(OPTIONS), -(-VOCAB // 32)), np.int32) | 0xFF
    permitted = np.unpackbits(grammar.view(np.uint8), axis=1, bitorder="little")[:, :VOCAB]
    params = [
        SamplingParams(**options, seed=0, top_logprobs=20, logprobs_mode="processed_logprobs")
        for options in OPTIONS
    ]
    state = make_state(params, [PROMPT] * len(params), VOCAB)
    sampled, _ = sample(logits, state, grammar)  # pyright: ignore[reportArgumentType]
    errors = []
    for row, options in enumerate(OPTIONS):
        expected = _expected_probabilities(logits[row], permitted[row], options)
        errors += [*(np.exp(sampled.top_logprobs[row]) - np.sort(expected)[:-21:-1])]
        errors += [expected[int(sampled.tokens[row])] / np.exp(sampled.logprobs[row]) - 1]
    return Finding("error in probabilities", float(np.abs(errors).max()), 1e-3)


def _check_frequencies() -> Finding:
    rows, steps, vocab = 256, 40, 300
    logits = np.random.default_rng(0).normal(0, 1, vocab).astype(np.float32)
    state = make_state([SamplingParams(seed=seed) for seed in range(rows)], [[0]] * rows, vocab)
    counts = np.zeros(vocab)
    for _ in range(steps):
        sampled, state = sample(np.tile(logits, (rows, 1)), state)
        counts += np.bincount(sampled.tokens, minlength=vocab)
    expected = rows * steps * np.exp(logits) / np.exp(logits).sum()
    # For a correct sampler this statistic has a mean of 1 and a standard deviation of 0.08.
    return Finding("reduced chi-squared", float(((counts - expected) ** 2 / expected).mean()), 1.4)


def checks() -> Iterator[Check]:
    yield "sampler: filters, penalties and masks", _check_logprobs
    yield "sampler: frequencies of draws", _check_frequencies
