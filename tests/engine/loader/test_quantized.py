"""Quantized checkpoints, against the weights that their own writers read back."""

import json
import shutil
import tracemalloc
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.conftest import SMALL
from tests.engine.helpers import greedy, needs_cpu_kernels, random_prompts, run_in_process, slow
from tests.quantized import by_compressed_tensors
from tests.quantized.cases import CASES, Checkpoints
from tests.reference import Reference
from tests.tiny import edit_json
from tests.tpu_interpreter import interpreted
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.loader.quantization.layouts import StoredMatrix
from tokenloom.engine.loader.safetensors import _stack
from tokenloom.engine.models.tensors import methods_of, specs, weight_groups
from tokenloom.engine.runner import layout_planner
from tokenloom.engine.runner.backends import backend_selector


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, byte_model):
    return Checkpoints(tmp_path_factory.mktemp("quantized"), byte_model)


def opened(folder, **settings):
    return Checkpoint(EngineConfig(model=str(folder), **settings))


def tensors_of(folder):
    """Every tensor that is read from the checkpoint, with the quantized ones widened."""
    source, found = opened(folder), {}
    read = source.reader()
    for group in weight_groups(source.arch):
        tensors = dict(read(group))
        for module, method in methods_of(source.arch, group.kind).items():
            parts = method.parts(specs(source.arch, group.kind)[f"{module}.weight"])
            own = {part: tensors.pop(f"{module}.{part}") for part in parts}
            assert {p: x.dtype.name for p, x in own.items()} == {p: parts[p].dtype for p in parts}
            tensors[f"{module}.weight"] = method.widen(own)
        found |= {f"{group.name}/{name}": tensor for name, tensor in tensors.items()}
    return found


def assert_same_tensors(folder, expected_folder):
    found, expected = tensors_of(folder), tensors_of(expected_folder)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        np.testing.assert_allclose(tensor, expected[name], rtol=1e-6, err_msg=name)


def edited(folder, tmp_path, tensors=None, **settings):
    """A copy of the quantized checkpoint, with `tensors` applied to them, and other settings."""
    copy = shutil.copytree(folder / "quantized", tmp_path / "edited")
    stated = json.loads((copy / "config.json").read_text())["quantization_config"]
    edit_json(copy / "config.json", quantization_config=stated | settings)
    if tensors:
        stored = {k: v.clone() for k, v in load_file(copy / "model.safetensors").items()}
        tensors(stored)
        save_file(stored, copy / "model.safetensors")
    return copy


def generate(model, devices=1, backend="auto", self_test=False, **settings):
    """The CPU kernels' self-test would take most of the time."""
    settings = SMALL | {"tensor_parallel_size": devices, "attention_backend": backend} | settings
    skipped = patch.object(backend_selector, "find_cpu_fault", lambda *_: None)
    with nullcontext() if self_test else skipped, LLM(model, **settings) as llm:
        return llm.generate(random_prompts(0, [1, 40]), greedy(6))


@pytest.mark.parametrize("case", [c if callable(CASES[c][1]) else slow(c) for c in CASES])
def test_the_weights_are_those_that_the_writer_reads_back(case, checkpoints, caplog):
    folder = checkpoints[case]
    assert_same_tensors(folder / "quantized", folder / "widened")
    assert "no use for" not in caplog.text
    if "E8M0" not in case:  # DeepSeek stores such scales in float32, under the same config
        source = opened(folder / "quantized")
        assert source.arch == source.reader().arch, "config.json alone must give the methods"


@needs_cpu_kernels
@pytest.mark.parametrize(
    "case",
    [
        "float-quantized",
        *map(slow, ["fp8 by block, Qwen3.5", "fp8 by block, DeepSeek", "mxfp4"]),
        *map(slow, ["several config groups", "int-quantized"]),
        *map(slow, ["pack-quantized", "awq, fused tensors", "gptq, desc_act"]),
    ],
)
def test_the_cpu_kernels_match_transformers_with_the_same_bits_on_four_devices(
    case, checkpoints, one_bucket, caplog
):
    folder = checkpoints[case]
    one = generate(folder / "quantized", self_test=case in ("mxfp4", "gptq, desc_act"))
    four = generate(folder / "quantized", 4)
    reference = Reference(folder / "widened")
    for result in one:
        reference.check_greedy(result)
    assert [r.choices[0].logprobs for r in one] == [r.choices[0].logprobs for r in four]
    assert "FAILED" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "devices"),
    [("several config groups", 4), ("mxfp4", 1), ("gptq, desc_act", 4)],
)
def test_the_xla_path_matches_transformers(case, devices, checkpoints, one_bucket):
    folder = checkpoints[case]
    for result in generate(folder / "quantized", devices, "xla"):
        Reference(folder / "widened").check_greedy(result)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it interprets the kernels")
@pytest.mark.parametrize("platform", ["cpu", "tpu"], ids=["Triton", "Pallas"])
def test_the_accelerators_kernels_match_transformers(
    platform, checkpoints, monkeypatch, one_bucket
):
    """Attention stays with XLA, since interpreting it is slow. A CPU interprets Triton."""
    choose = layout_planner._choose_numerics
    monkeypatch.setattr(
        layout_planner,
        "_choose_numerics",
        lambda *given: replace(choose(*given), platform=platform, quantized_kernel=True),
    )
    folder = checkpoints["int-quantized"]
    with (
        interpreted() if platform == "tpu" else nullcontext(),
        LLM(folder / "quantized", **SMALL, attention_backend="xla") as llm,
    ):
        (result,) = llm.generate(random_prompts(0, [9]), greedy(1))
        jax.block_until_ready(llm._client.core.runner.executor.hidden)
    Reference(folder / "widened").check_greedy(result)


@pytest.mark.parametrize("case", ["several config groups", slow("gptq, desc_act")])
def test_convert_keeps_every_part_in_a_format_that_older_releases_refuse(
    case, checkpoints, tmp_path
):
    source = checkpoints[case] / "quantized"
    run_in_process("convert", source, tmp_path / "out")
    assert json.loads((tmp_path / "out/tokenloom.json").read_text())["format"] == 2
    before, after = opened(source).reader(), opened(tmp_path / "out")
    assert after.arch == before.arch  # the manifest is enough, for `plan`
    for group in weight_groups(before.arch):
        expected, found = (dict(read(group)) for read in (before, after.reader()))
        as_bytes = [{k: (v.dtype, v.tobytes()) for k, v in x.items()} for x in (expected, found)]
        assert as_bytes[0] == as_bytes[1]
    with pytest.raises(StartupError, match="already quantised"):
        opened(tmp_path / "out", quantization="int8")
    for methods, named in ([{"kind": "int3"}], "methods cannot be used"), ([], "has shape"):
        edit_json(tmp_path / "out/tokenloom.json", methods=methods)
        with pytest.raises(StartupError, match=named):
            opened(tmp_path / "out").stored_dtype()


@pytest.mark.slow
def test_the_stored_tensors_correct_a_config_that_is_wrong(checkpoints, tmp_path, one_bucket):
    folder = checkpoints["fp8 with E8M0 scales"]
    model = edited(folder, tmp_path, modules_to_not_convert=["mlp"], weight_block_size=[128, 128])
    source = opened(model)
    assert source.arch != source.reader().arch
    for result in generate(model):
        Reference(folder / "widened").check_greedy(result)


@pytest.mark.slow
def test_zero_points_and_an_order_count_whatever_the_config_says(checkpoints, tmp_path, caplog):
    def add_a_bias_of_zeros(tensors):
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(192)

    folder = checkpoints["gptq, desc_act"]
    model = edited(folder, tmp_path, add_a_bias_of_zeros, sym=True, desc_act=False)
    assert_same_tensors(model, folder / "widened")
    assert "no use for" not in caplog.text


@pytest.mark.slow
def test_a_zero_point_of_0_survives_gptqs_version_1(checkpoints, tmp_path):
    """GPTQModel makes version 1 by subtracting from whole words, so such a zero borrows."""

    def to_version_1(tensors):
        zeros = [tensor for name, tensor in tensors.items() if name.endswith("qzeros")]
        assert any((words & 15 == 0).any() for words in zeros)
        for words in zeros:
            words -= 0x11111111

    folder = checkpoints["gptq v2"]
    model = edited(folder, tmp_path, to_version_1, checkpoint_format="gptq")
    assert_same_tensors(model, folder / "widened")


@pytest.mark.slow
def test_compressed_tensors_may_have_an_activation_order(checkpoints, tmp_path):
    """The package no longer writes one. Its tensors were GPTQ's, transposed."""

    def rename(tensors):
        for module in [name.removesuffix("qweight") for name in tensors if "qweight" in name]:
            tensors[f"{module}qzeros"] += 0x11111111
            names = {"qweight": "packed", "scales": "scale", "qzeros": "zero_point"}
            for old, new in (names | {"g_idx": "g_idx"}).items():
                tensors[f"{module}weight_{new}"] = tensors.pop(module + old).t().contiguous()

    folder = checkpoints["gptq, desc_act"]
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    groups = {"group_0": by_compressed_tensors.group(**weights)}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    model = edited(folder, tmp_path, rename, **settings, config_groups=groups, ignore=["lm_head"])
    assert all(method.reordered for _, method in opened(model).arch.layers[0].methods)
    assert_same_tensors(model, folder / "widened")


def test_fp8_experts_may_be_stacked_as_transformers_holds_them(checkpoints, tmp_path):
    def stack(tensors):
        experts = "model.layers.1.mlp.experts"
        for stacked, singles in ("gate_up", ["gate", "up"]), ("down", ["down"]):
            for suffix in "", "_scale_inv":
                names = [
                    f"{experts}.{e}.{s}_proj.weight{suffix}" for e in range(6) for s in singles
                ]
                joined = torch.cat([tensors.pop(name) for name in names])
                tensors[f"{experts}.{stacked}_proj{suffix}"] = joined.unflatten(0, (6, -1))

    folder = checkpoints["fp8 by block"]
    assert_same_tensors(edited(folder, tmp_path, stack), folder / "widened")


def test_a_tied_config_with_a_quantized_head_is_untied(checkpoints, tmp_path):
    folder = checkpoints["several config groups"]
    model = edited(folder, tmp_path)
    edit_json(model / "config.json", tie_word_embeddings=True)
    assert_same_tensors(model, folder / "widened")


@pytest.mark.slow
def test_dummy_weights_take_the_methods_of_the_config(checkpoints, tmp_path, one_bucket):
    model = edited(checkpoints["mxfp4"], tmp_path)
    (model / "model.safetensors").unlink()
    first, second = generate(model, load_format="dummy")
    assert first.choices[0].token_ids != second.choices[0].token_ids
    assert np.isfinite([entry.logprob for entry in second.choices[0].logprobs]).all()


UP = "model.layers.1.mlp.experts.2.up_proj.weight"


def unquantize_one_expert(tensors):
    del tensors[f"{UP}_scale_inv"]
    tensors[UP] = tensors[UP].float()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop("model.layers.0.mlp.up_proj.weight_scale_inv"), "up_proj.* is F8_E4M3"),
        (lambda t: t.pop(UP), f"no tensor {UP}"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(3, 5)}), r"\(3, 5\), which fits no"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(4, 8)}), "multiple of 16, got 8"),
        (lambda t: t.update({UP: t[UP].to(torch.float8_e5m2)}), "is F8_E5M2"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), r"has shape \(64, 128\)"),
        (unquantize_one_expert, "not all quantised in the same way"),
    ],
)
def test_tensors_that_make_no_matrix_are_refused_by_name(damage, message, checkpoints, tmp_path):
    with pytest.raises(StartupError, match=message):
        opened(edited(checkpoints["fp8 by block"], tmp_path, damage)).reader()


def test_a_fused_tensor_is_unpacked_once(checkpoints):
    with patch.object(StoredMatrix, "read", autospec=True, side_effect=StoredMatrix.read) as read:
        tensors_of(checkpoints["awq, fused tensors"] / "quantized")
    names = [call.args[0].name for call in read.call_args_list]
    assert any("qkv_proj" in name for name in names)
    assert len(names) == len(set(names))


def test_experts_are_not_held_twice_as_they_are_stacked():
    tracemalloc.start()
    try:
        stacked = _stack(({"weight": np.full(2**18, i, np.uint8)} for i in range(32)), 32)["weight"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (stacked == np.arange(32)[:, None]).all()
    assert peak < 1.5 * stacked.nbytes
