import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax
from scipy.stats import chisquare

from tests.engine.helpers import slow
from tests.reference import processed_logprobs
from tokenloom.sampling import Failure, InvalidRequestError, SamplingParams, make_state, sample
from tokenloom.sampling.ops.blocks import largest, pad_vocab
from tokenloom.sampling.ops.filters import find_cutoff
from tokenloom.sampling.params import OPTIONS

VOCAB = 9001  # no multiple of 32, and past the size at which searches go by blocks
ROWS = 4
PROCESSED = {"top_logprobs": 20, "logprobs_mode": "processed_logprobs"}


def maybe(strategy):
    return st.none() | strategy


token_ids = st.integers(0, VOCAB - 1)
filters = {
    "top_k": maybe(st.integers(-1, 80) | st.integers(80, 2 * VOCAB)),
    "top_p": maybe(st.floats(0.01, 1)),
    # A `min_p` below float32's range counts as 0, which the float64 reference would notice.
    "min_p": maybe(st.just(0) | st.floats(1e-30, 1) | st.floats(1e-30, 1e-3)),
}
OPTION_VALUES = dict(
    temperature=maybe(st.just(0) | st.floats(0.1, 3)),
    repetition_penalty=maybe(st.floats(0.5, 2)),
    frequency_penalty=maybe(st.floats(-2, 2)),
    presence_penalty=maybe(st.floats(-2, 2)),
    logit_bias=maybe(st.dictionaries(token_ids, st.just(-100) | st.floats(-10, 10), max_size=5)),
    allowed_token_ids=maybe(st.lists(token_ids, min_size=6, max_size=30, unique=True)),
    seed=st.integers(-(2**63), 2**63 - 1),
    **filters,
    **{name: st.just(value) for name, value in PROCESSED.items()},
)
every_option = st.builds(SamplingParams, **OPTION_VALUES)
# These depend on earlier steps or on the engine, and have tests of their own.
TESTED_APART = {"n", "bad_words", "min_tokens", "stop_token_ids", "ignore_eos"}
# Each example runs the sampler, so shrinking a failure would take minutes.
unshrunk = settings(phases=[Phase.explicit, Phase.generate])


def batch_of(strategy):
    return st.lists(strategy, min_size=ROWS, max_size=ROWS)


def random_logits(seed, rows=ROWS, vocab=VOCAB):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(rows, vocab)) * rng.uniform(0.5, 5, (rows, 1))).astype(np.float32)


def run(logits, params, steps=1, grammar=None, **options):
    """The tokens that each row draws when it is given the same logits at every step."""
    state = make_state(params, [[0]] * len(params), logits.shape[1], **options)
    tokens = []
    for _ in range(steps):
        sampled, state = sample(logits, state, grammar)
        tokens.append(np.asarray(sampled.tokens))
    return np.stack(tokens, axis=1).tolist()


def bitmask_of(*allowed_in_row):
    words = np.full((len(allowed_in_row), -(-VOCAB // 32)), -1, np.int32)
    for row, allowed in enumerate(allowed_in_row):
        if allowed is not None:
            words[row] = 0
            for token in allowed:
                words.view(np.uint32)[row, token // 32] |= np.uint32(1 << token % 32)
    return words


def test_every_option_of_the_sampler_is_tested():
    applied = {name for name, declared in OPTIONS.items() if declared.in_sampler}
    assert applied == OPTION_VALUES.keys() | TESTED_APART


@unshrunk
@given(st.integers(0, 2**32), batch_of(st.builds(SamplingParams, **filters)))
def test_the_kept_set_is_that_of_transformers(seed, params):
    logits = random_logits(seed)
    gaps = logits.max(axis=-1, keepdims=True) - np.asarray(pad_vocab(jnp.asarray(logits)))
    rows = make_state(params, [[0]] * ROWS, VOCAB).rows
    cutoffs = np.asarray(jax.jit(find_cutoff)(gaps, rows.top_k, rows.top_p, rows.min_p))
    for row, options in enumerate(params):
        kept = gaps[row, :VOCAB] <= cutoffs[row]
        expected = np.isfinite(processed_logprobs(logits[row], options))
        # Float32 sums place the edge of top-p to about a millionth of the mass, and no closer.
        assert np.exp(log_softmax(logits[row]))[kept != expected].sum() < 1e-6
        if options.top_p in (None, 1):
            assert (kept == expected).all()


@unshrunk
@given(st.integers(0, 2**32), batch_of(every_option))
def test_each_row_draws_from_its_own_processed_distribution(seed, params):
    logits = random_logits(seed)
    prompts = np.argsort(-logits)[:, 1:4].tolist()  # likely tokens, so that penalties matter
    state, outputs = make_state(params, prompts, VOCAB), [[] for _ in params]
    for _ in range(3):
        sampled, state = jax.device_get(sample(logits, state))
        for row, token in enumerate(sampled.tokens):
            expected = processed_logprobs(logits[row], params[row], prompts[row], outputs[row])
            assert sampled.logprobs[row] == pytest.approx(expected[token], abs=1e-3)
            best = np.sort(expected)[::-1][:20]
            np.testing.assert_allclose(sampled.top_logprobs[row], best, atol=1e-3)
            outputs[row].append(token)


@unshrunk
@given(st.integers(0, 2**32), batch_of(every_option))
def test_a_seeded_row_is_the_same_alone_and_among_others(seed, params):
    logits = random_logits(seed)
    assert run(logits[2:3], params[2:3], steps=3) == run(logits, params, steps=3)[2:3]


@pytest.mark.parametrize(
    "options",
    [
        slow({}),
        slow({"temperature": 0.6, "top_k": 30}),
        {"temperature": 1.5, "top_p": 0.9},
        slow({"min_p": 0.02}),
    ],
)
def test_draws_follow_the_processed_distribution(options):
    logits = np.random.default_rng(0).normal(0, 1.5, 700).astype(np.float32)
    params = [SamplingParams(seed=seed, **options) for seed in range(200)]
    counts = np.bincount(np.ravel(run(np.tile(logits, (200, 1)), params, steps=250)), minlength=700)
    expected = np.exp(processed_logprobs(logits, params[0])) * counts.sum()
    assert not counts[expected == 0].any()
    common = expected >= 10
    pooled = [(counts[common], expected[common])]
    if (rare := ~common & (expected > 0)).any():
        pooled.append(([counts[rare].sum()], [expected[rare].sum()]))
    assert chisquare(*map(np.concatenate, zip(*pooled, strict=True))).pvalue > 1e-3


def test_raw_logprobs_ignore_every_option():
    logits = random_logits(1)
    options = {"temperature": 0.3, "top_k": 2, "repetition_penalty": 2, "logit_bias": {7: 50}}
    params = [SamplingParams(top_logprobs=20, **options)] * 3 + [SamplingParams(**PROCESSED)]
    sampled, _ = jax.device_get(sample(logits, make_state(params, [[0]] * ROWS, VOCAB)))
    expected = log_softmax(logits.astype(np.float64), axis=-1)
    np.testing.assert_allclose(sampled.logprobs, expected[range(ROWS), sampled.tokens], atol=1e-4)
    assert (sampled.top_ids == np.argsort(-logits)[:, :20]).all()


@pytest.mark.parametrize("k", [1, 20, 64])
def test_the_blockwise_search_equals_a_sort(k):
    logits = random_logits(k, vocab=128 * 90)
    logits[0, 128:256] += 100  # all the best in one block
    values, ids = largest(jnp.asarray(logits), k)
    assert (np.asarray(ids) == np.argsort(-logits)[:, :k]).all()
    assert (np.asarray(values) == -np.sort(-logits)[:, :k]).all()


@pytest.mark.parametrize("top_p", [1e-40, 0])
def test_extreme_options_give_the_greedy_token(top_p):
    logits = random_logits(2)
    extremes = [{"temperature": 1e-40}, {"top_p": top_p}, {"min_p": 1}, {"top_k": 1}]
    tokens = run(logits, [SamplingParams(**options) for options in extremes])
    assert tokens == logits.argmax(axis=-1)[:, None].tolist()


def test_greedy_takes_the_lowest_id_on_a_tie():
    logits = np.zeros((ROWS, VOCAB), np.float32)
    logits[:, [8000, 300, 301]] = 1
    assert run(logits, [SamplingParams(temperature=0)] * ROWS) == [[300]] * ROWS


def test_unseeded_rows_differ_and_seed_zero_is_a_seed():
    params = [SamplingParams(), SamplingParams(), SamplingParams(seed=0), SamplingParams(seed=0)]
    tokens = run(np.zeros((ROWS, VOCAB), np.float32), params, steps=5)
    assert tokens[0] != tokens[1]
    assert tokens[2] == tokens[3]


def test_a_bias_of_minus_100_is_a_ban():
    logits = np.zeros((ROWS, VOCAB), np.float32)
    logits[:, 5] = 1000
    params = [SamplingParams(temperature=0, logit_bias={5: b}) for b in (-100, -99.9, 0, 100)]
    assert run(logits, params) == [[0], [5], [5], [5]]


def test_all_1024_bias_entries_apply():
    logits = random_logits(3)
    order = np.argsort(-logits)
    params = [
        SamplingParams(temperature=0, logit_bias=dict.fromkeys(o[:1024], -100)) for o in order
    ]
    assert run(logits, params) == order[:, 1024:1025].tolist()


def test_a_grammar_masks_only_its_own_row():
    logits = random_logits(4)
    grammar = bitmask_of([31], None, [VOCAB - 1], None)
    tokens = run(logits, [SamplingParams(temperature=0)] * ROWS, grammar=grammar)
    assert tokens == [[31], [logits[1].argmax()], [VOCAB - 1], [logits[3].argmax()]]


def test_min_tokens_holds_back_stop_tokens_unless_the_grammar_is_complete():
    logits = np.zeros((ROWS, VOCAB), np.float32)
    logits[:, [9, 8, 7]] = 3, 2, 1
    params = [
        SamplingParams(temperature=0, min_tokens=2),
        SamplingParams(temperature=0, min_tokens=2, stop_token_ids=[8]),
        SamplingParams(temperature=0, min_tokens=2, ignore_eos=True),
        SamplingParams(temperature=0, min_tokens=2),
    ]
    tokens = run(logits, params, 3, bitmask_of(None, None, None, [9]), end_token_ids=[9])
    assert tokens == [[8, 8, 9], [7, 7, 9], [9, 9, 9], [9, 9, 9]]


@given(batch_of(st.lists(st.text("abc", min_size=1, max_size=4), max_size=5)), st.integers(0, 999))
def test_a_bad_word_is_never_completed_and_nothing_else_is_banned(words, seed):
    def encode(text):
        return [" abcd".index(letter) for letter in text]

    logits = np.zeros((ROWS, VOCAB), np.float32)
    common = {"allowed_token_ids": [1, 2, 3, 4], "seed": seed, **PROCESSED}
    params = [SamplingParams(bad_words=each, **common) for each in words]
    state, texts = make_state(params, [[0]] * ROWS, VOCAB, encode=encode), [""] * ROWS
    for _ in range(10):
        sampled, state = jax.device_get(sample(logits, state))
        for row, text in enumerate(texts):
            open_letters = {c for c in "abcd" if not (text + c).endswith(tuple(words[row]))}
            possible = sampled.top_ids[row][np.isfinite(sampled.top_logprobs[row])]
            assert {" abcd"[token] for token in possible} == open_letters
            texts[row] += " abcd"[sampled.tokens[row]]


def test_a_row_that_cannot_be_drawn_fails_alone():
    logits = random_logits(5)
    healthy = run(logits[3:], [SamplingParams(seed=1, top_p=0.9)])
    logits[0, 17], logits[1, 17] = np.nan, np.inf
    nothing = SamplingParams(allowed_token_ids=[3], logit_bias={3: -100})
    params = [SamplingParams(), SamplingParams(), nothing, SamplingParams(seed=1, top_p=0.9)]
    failures = [[Failure.NON_FINITE_LOGITS]] * 2 + [[Failure.NO_TOKEN_LEFT]]
    assert run(logits, params) == failures + healthy


def test_it_runs_inside_a_callers_jit_and_scan():
    logits, params = random_logits(6), [SamplingParams(seed=3, frequency_penalty=1)] * ROWS

    @jax.jit
    def rollout(logits, state):
        def step(state, _):
            sampled, state = sample(logits, state)
            return state, sampled.tokens

        return jax.lax.scan(step, state, length=4)[1].T

    assert rollout(logits, make_state(params, [[0]] * ROWS, VOCAB)).tolist() == run(
        logits, params, 4
    )


def test_logits_of_another_width_are_refused():
    state = make_state([None], jnp.array([[1, 2]]), 100)
    with pytest.raises(ValueError, match=r"expected \(1, 100\)"):
        sample(jnp.zeros((1, 120)), state)


def test_the_step_never_sorts_or_ranks_the_whole_vocabulary():
    vocab = 151_936
    logits = jax.ShapeDtypeStruct((ROWS, vocab), jnp.float32)
    program = sample.lower(logits, make_state([SamplingParams()] * ROWS, [[0]] * ROWS, vocab))
    lines = program.as_text().splitlines()
    ranking = [line for line in lines if "chlo.top_k" in line or "stablehlo.sort" in line]
    assert ranking
    assert not [line for line in ranking if f"x{vocab}x" in line]


@pytest.mark.parametrize(
    "option", [{"n": 2}, {"max_tokens": 5}, {"stop": "a"}, {"bad_words": ["a"]}]
)
def test_an_option_that_the_step_alone_cannot_apply_is_refused(option):
    with pytest.raises(InvalidRequestError) as refusal:
        make_state([SamplingParams(**option)], [[0]], VOCAB)
    assert [refusal.value.field] == list(option)
