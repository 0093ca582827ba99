"""`doctor --bench` does the work that it reports, on a model that fits. No speed is tested."""

import json
import logging
import re

import jax
import pytest

from tests.engine.helpers import run_in_process
from tokenloom.engine.models.registry import identify
from tokenloom.engine.models.tensors import specs
from tokenloom.engine.tools.bench.ceilings import Ceilings
from tokenloom.engine.tools.doctor import report, speed, workload
from tokenloom.engine.tools.plan.targets import Target
from tokenloom.server.cli.config_file import read_config


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("v5e-1", "Llama-3.1-8B cut to 8 of its 32 layers"),
        ("v5e-4", "Llama-3.1-8B"),
        ("v6e-1", "Llama-3.1-8B"),
        ("v6e-8", "Llama-3.3-70B"),
        ("h100", "Llama-3.1-8B"),
        ("h100-4", "Llama-3.3-70B"),
    ],
)
def test_the_model_is_the_largest_that_fits(name, model):
    target = Target.named(name)
    devices, free = jax.devices()[:1] * target.size, target.usable_memory(None, target.size)
    assert workload.choose_workload(devices, target.platform, free).config.model == model


def test_a_device_that_holds_none_of_those_gets_the_cpus_model():
    on_a_cpu = workload.choose_workload(jax.devices(), "cpu", 10**12)
    assert workload.choose_workload(jax.devices()[:1], "gpu", 4 * 10**9) == on_a_cpu


@pytest.mark.parametrize("name", ["v6e-1-llama-3.1-8b", "v6e-8-llama-3.3-70b"])
def test_a_model_has_the_shape_of_the_one_that_it_is_named_after(name):
    shipped = read_config(name)
    named = shipped["model"].removeprefix("meta-llama/").removesuffix("-Instruct")
    ours = identify(json.loads(workload._workload(named, 1024).config.architecture))[1]
    theirs = identify(json.loads(shipped["architecture"]))[1]
    for kind in None, theirs.layers[0]:
        assert specs(ours, kind and ours.layers[0]) == specs(theirs, kind)
    assert ours.states(1) == theirs.states(1)
    assert (len(ours.layers), ours.tied_embeddings) == (len(theirs.layers), False)


@pytest.fixture
def only_bench(monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "tokenloom")  # as the command does, but undone afterwards
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator would time a large model")
    for module in report.kernels, report.sampler, report.sharding, report.invariance:
        monkeypatch.setattr(module, "checks", list)
    monkeypatch.setattr(speed.choices, "comparisons", lambda: iter(["this 1 ms, that 2 ms"]))


@pytest.mark.slow
def test_the_report_times_each_part_and_outlives_one_that_fails(
    only_bench, one_bucket, monkeypatch, capsys
):
    monkeypatch.setitem(workload._SHAPES, "SmolLM2-135M", (1, 64, 64, 1, 1, 1000, True))
    monkeypatch.setitem(speed.PUBLISHED, "cpu", speed.PUBLISHED["TPU v6 lite"])
    monkeypatch.setattr(speed, "measure_ceilings", lambda: Ceilings(1e6, {"float32": 1e9}))

    def bench_decode(engine, ceilings, rows, context, steps, options, real=speed.bench_decode):
        if options.get("top_k"):
            raise RuntimeError("the chip is on fire\nand so on")
        return real(engine, ceilings, rows, context, steps, options)

    monkeypatch.setattr(speed, "bench_decode", bench_decode)
    with pytest.raises(SystemExit, match="1 of the checks failed"):
        run_in_process("doctor", "--bench")
    text = capsys.readouterr().out
    lines = text[text.index("measured ") :].splitlines()
    assert [line.split()[0] for line in lines] == [
        *("measured", "published", "model", "engine", "prefill"),
        *("decode", "decode", "FAILED", "decode", "decode"),
        *["sampler"] * 4,
        "choice",
    ]
    assert "1,640 GB/s, and does 918 TFLOP/s" in lines[1]
    assert lines[7] == "FAILED    decode, 64 x filtered: RuntimeError: the chip is on fire"
    step, _, limit, _ = map(float, re.findall(r"\d+\.\d+", lines[6]))
    weights, token = 4 * (1000 * 64 + 7 * 64 * 64), 4 * 2 * 64  # bytes, read at one a microsecond
    assert weights + 64 * 64 * token < 1000 * limit < weights + 64 * 128 * token
    sampler, percent = map(float, re.findall(r"\d+\.\d+", lines[12]))
    assert percent / 100 * step == pytest.approx(sampler, abs=0.01 + step / 1000)


def test_an_engine_that_cannot_start_is_a_line_and_the_choices_follow(only_bench, monkeypatch):
    monkeypatch.setattr(speed, "measure_ceilings", lambda: Ceilings(1e9, {"float32": 1e9}))
    monkeypatch.setitem(workload._SHAPES, "SmolLM2-135M", (1, 2**12, 2**28, 1, 1, 1000, True))
    lines = []
    assert report.examine(lines.append, {"greedy": {"temperature": 0}}) == 1
    assert re.match("FAILED +timing the engine: .*not enough memory", lines[-2])
    assert lines[-1] == "choice    this 1 ms, that 2 ms"
