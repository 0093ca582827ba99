"""The benchmarks do the work that they report. Their speed is not tested."""

import json
import subprocess
import sys
from contextlib import closing

import jax
import numpy as np
import pytest

from tests.conftest import SMALL
from tests.engine.helpers import run_in_process
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tokenloom.engine import LLM
from tokenloom.engine.runner import profiler
from tokenloom.engine.tools.bench.sampler import sorting_sample
from tokenloom.sampling import SamplingParams, make_state, sample
from tokenloom.server.cli.loadgen import SAMPLING


@pytest.fixture
def bench(capsys):
    def records(*arguments):
        run_in_process("bench", *arguments)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return records


@pytest.fixture(scope="module")
def site(byte_model, tmp_path_factory):
    with hosting(byte_model, tmp_path_factory.mktemp("bench"), *SMALL_FLAGS) as running:
        yield running


@pytest.mark.parametrize("flag", ["--sampling=everything", "--schema-every=2"])
def test_bench_serve_reports_what_the_server_counted(site, bench, flag):
    names = "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
    before = np.array([site.metric(name) for name in names])
    (report,) = bench(
        "serve",
        "--url",
        site.url,
        "--clients=3",
        "--prompt=9",
        "--output=20",
        "--vocab=250",
        flag,
    )
    assert ([site.metric(name) for name in names] - before).tolist() == [6 * 9, 6 * 20]
    assert report["requests"] == 6
    for spread in report["first_token_ms"], report["between_tokens_ms"]:
        assert spread.keys() == {"median", "p99"}
        assert spread["median"] <= spread["p99"]


def test_bench_serve_passes_on_a_refusal(site, bench):
    with pytest.raises(SystemExit, match="answered 400"):
        bench("serve", "--url", site.url)  # the usual prompts have ids that this model lacks


@pytest.mark.slow
def test_bench_engine_needs_no_server_or_grammar_library(byte_model):
    hide = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'xgrammar', 'orbax', 'torch']))"
    )
    start = "import runpy; runpy.run_module('tokenloom.server', run_name='__main__')"
    load = "--rows 1 3 --context 20 --steps 4 --sampling greedy everything --load-format dummy"
    command = [sys.executable, "-c", f"{hide}; {start}", "bench", "engine", byte_model]
    run = subprocess.run([*command, *load.split(), *SMALL_FLAGS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    device, prefill, *steps = map(json.loads, run.stdout.splitlines())
    assert (device["device"], prefill["prefill_context"]) == ("1 x cpu", 20)
    assert [(step["decode_rows"], step["sampling"]) for step in steps] == [
        (rows, name) for rows in (1, 3) for name in ("greedy", "everything")
    ]
    assert prefill["share_of_matmul_rate"] >= 0
    for step in steps:
        share = step["sampler_ms"] / step["step_ms"]
        assert step["sampler_share_of_step"] == pytest.approx(share, abs=0.01)
        assert step["times_limit"] > 0
    assert all(20 < step["mean_context"] < 40 for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_bench_engine_times_steps_by_their_drafts(method, bench, byte_model, one_bucket):
    settings = {"method": method, "num_speculative_tokens": 3}
    settings |= {"model": str(byte_model)} if method == "draft_model" else {}
    flags = [*SMALL_FLAGS, "--rows=2", "--context=20", "--steps=8", "--load-format=dummy"]
    flags.append(f"--speculative-config={json.dumps(settings)}")
    *_, plain, one, two, three = bench("engine", byte_model, *flags)
    assert "drafts" not in plain
    for count, step in enumerate([one, two, three], 1):
        assert step["drafts"] == count
        assert count - 0.5 < step["drafts_made"] <= count
        assert step["times_plain"] == pytest.approx(step["step_ms"] / plain["step_ms"], abs=0.01)


def test_bench_sampler_times_each_option(bench):
    records = bench("sampler", "--rows=2", "--vocab=1000", "--repeats=1")
    assert {"greedy", "top_p", "penalties", "logprobs"} < {record["options"] for record in records}
    assert records[-1].keys() == {"options", "ms", "sorting_ms", "times_faster"}


@pytest.mark.slow
def test_the_sorting_sampler_does_the_same_work():
    rows, vocab = 2000, 1000
    logits = np.tile(np.random.default_rng(0).normal(0, 3, vocab).astype(np.float32), (rows, 1))
    params = [SamplingParams(**SAMPLING["everything"] | {"seed": seed}) for seed in range(rows)]
    state = make_state(params, [[int(logits[0].argmax())]] * rows, vocab)
    grammar = np.full((rows, 32), 0x55555555, np.int32)
    ours, theirs = (jax.jit(step)(logits, state, grammar)[0] for step in (sample, sorting_sample))
    assert len(set(ours.tokens.tolist())) > 2
    assert set(ours.tokens.tolist()) == set(theirs.tokens.tolist())
    np.testing.assert_allclose(ours.top_logprobs, theirs.top_logprobs, atol=1e-5)


def test_a_trace_is_written_after_its_steps(byte_model, tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "STEPS", 3)
    with closing(LLM(byte_model, profile_dir=tmp_path / "trace", **SMALL)) as llm:
        llm.generate([[5, 6]], SamplingParams(max_tokens=8, ignore_eos=True))
        (file,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert names & {"PjitFunction(layers)", "PjitFunction(forward)"}
