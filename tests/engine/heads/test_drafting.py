"""Trained heads in the engine: they change no reply, and draft just as they do in torch."""

import functools
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.conftest import SMALL
from tests.engine.helpers import (
    fill_cache_with_nan,
    greedy,
    needs_cpu_kernels,
    random_prompts,
    slow,
    tokens_of,
)
from tests.heads import training
from tests.heads.reference import draft
from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams
from tokenloom.sampling.ops.verifier import REJECTED

pytestmark = needs_cpu_kernels

DRAFTS, REPLY = 3, 16
# There are more than the slots, and the longest are prefilled in several chunks.
PROMPTS = random_prompts(0, [12, 1, 45, 7, 70, 20, 33, 4], range(training.VOCAB))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train = {"mtp": training.trained_mtp, "eagle3": training.trained_eagle3}
    return functools.cache(lambda method: train[method](tmp_path_factory.mktemp(method)))


@pytest.fixture(scope="module")
def drafting(trained):
    """Starts each engine once, with the one bucket of the first test that asks for it."""

    @functools.cache
    def start(method, backend, devices):
        model, speculation, _, _ = trained(method)
        speculation = speculation | {"num_speculative_tokens": DRAFTS, "adaptive": False}
        settings = SMALL | {"attention_backend": backend, "tensor_parallel_size": devices}
        llm = engines.enter_context(LLM(model, speculative_config=speculation, **settings))
        fill_cache_with_nan(llm)
        return llm

    with ExitStack() as engines:
        yield start


@contextmanager
def recording_steps(llm):
    """Yields, for each row that had drafts: its tokens so far, and those verified and accepted."""
    speculator, steps = llm._client.core.speculator, []
    settle = speculator.settle

    def record(sequence, drafts, drawn):
        accepted = sum(token != REJECTED for token in drawn[1:])
        if sequence.slot is not None:
            steps.append((list(sequence.tokens), drafts.count, accepted))
        settle(sequence, drafts, drawn)

    with patch.object(speculator, "settle", record):
        yield steps


def accepted_in_torch(head, texts, steps):
    """How many greedy drafts would agree with the target's `texts`, in each of these steps."""
    features = [head.features(head.target.streams(torch.tensor([text]))) for text in texts]
    found = []
    for tokens, count, _ in steps:
        known = len(tokens)
        (index,) = (i for i, text in enumerate(texts) if text[:known] == tokens)
        drafts, _ = draft(head, features[index][:, : known - 1], tokens, count)
        right = [one == other for one, other in zip(drafts, texts[index][known:], strict=False)]
        found.append([*right, False].index(False))
    return found


@pytest.mark.parametrize("method", [slow("mtp"), "eagle3"])
def test_a_trained_head_predicts_unseen_text_and_needs_the_targets_features(trained, method):
    _, _, head, control = trained(method)
    tokens = training.texts(head.target, seed=1, count=32)
    streams = head.target.streams(tokens)

    def accuracy(head, streams):
        logits, expected = training.predict(head, streams, tokens)
        return (logits.argmax(-1) == expected).float().mean()

    assert accuracy(head, streams) > 0.7
    assert accuracy(head, [stream.roll(1, dims=0) for stream in streams]) < 0.5
    assert accuracy(control, streams) < 0.2


@pytest.mark.parametrize(
    ("method", "backend", "devices"),
    [("eagle3", "auto", 1), slow("mtp", "auto", 1), slow("eagle3", "xla", 2)],
)
def test_each_step_accepts_the_drafts_that_torch_predicts(
    trained, drafting, one_bucket, method, backend, devices
):
    """Only the right taps, positions, and keys and values give the same drafts."""
    (_, _, head, control), llm = trained(method), drafting(method, backend, devices)
    texts = [head.target.continued(torch.tensor([each]), REPLY)[0].tolist() for each in PROMPTS]
    with recording_steps(llm) as steps:
        replies = tokens_of(llm.generate(PROMPTS, greedy(REPLY)))
    assert replies == [text[-REPLY:] for text in texts]
    accepted = [count for _, _, count in steps]
    assert accepted == accepted_in_torch(head, texts, steps)
    assert set(accepted) == set(range(DRAFTS + 1))
    assert sum(accepted) > len(PROMPTS) * REPLY / 3
    assert sum(accepted) > 5 * sum(accepted_in_torch(control, texts, steps))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_sampled_replies_equal_those_with_no_head_bit_for_bit(
    trained, drafting, one_bucket, method
):
    model, _, head, _ = trained(method)
    prompts = random_prompts(1, map(len, PROMPTS), range(training.VOCAB))
    options = [{}, {"n": 2}, {"repetition_penalty": 1.3}, {"top_k": 3, "prompt_logprobs": 1}]
    if method == "eagle3":  # it cannot draft any token that this request allows
        options += [{"allowed_token_ids": (~head.t2d).nonzero().flatten().tolist()}]
    common = {"temperature": 0.7, "max_tokens": REPLY, "ignore_eos": True, "top_logprobs": 3}
    params = [
        SamplingParams(seed=index, **common, **options[index % len(options)])
        for index in range(len(prompts))
    ]

    def replies(llm):  # the second round finds its prompts in the cache
        results = [*llm.generate(prompts, params), *llm.generate(prompts, params)]
        return [(each.prompt_logprobs, each.choices) for each in results]

    with LLM(model, **SMALL) as plain, recording_steps(llm := drafting(method, "auto", 1)) as steps:
        assert replies(llm) == replies(plain)
    assert {count for _, _, count in steps} >= {0, 1, 2}
