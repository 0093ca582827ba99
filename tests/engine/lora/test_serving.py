"""Loading, choosing, swapping and refusing adapters."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.adapters import save_adapter, with_model
from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    greedy,
    needs_cpu_kernels,
    random_prompts,
    run_in_process,
    running_out_of_pages,
    wait_until,
)
from tests.engine.live.conftest import arrays_of, trained
from tests.tiny import edit_json
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.messages import Pause, Resume
from tokenloom.sampling import InvalidRequestError

PROMPTS = random_prompts(0, [9, 30, 3, 18, 27, 12])
OPTIONS = {
    "a": {"r": 16},
    "b": {"r": 1, "target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    "c": {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {r"layers\.0\.mlp\.up_proj": 20}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def references(byte_reference, folder):
    saved = {
        name: save_adapter(byte_reference, folder / name, seed, **options)
        for seed, (name, options) in enumerate(OPTIONS.items())
    }
    return saved | {None: byte_reference}


@pytest.fixture(scope="module")
def lora_llm(byte_model, folder, references):
    """It has three adapters, and room on the device for two."""
    modules = [f"a={folder / 'a'}", json.dumps({"name": "b", "path": str(folder / "b")})]
    with LLM(byte_model, lora_modules=modules, max_loras=2, **SMALL) as llm:
        llm.load_lora("c", folder / "c")
        yield llm


def test_more_adapters_than_slots_take_turns_and_survive_preemption(lora_llm, references):
    names, compiled = ["a", "b", "c", None, "a", "c"], compilation_count()
    with running_out_of_pages(lora_llm):
        results = lora_llm.generate(PROMPTS, greedy(14), lora=names)
    for name, result in zip(names, results, strict=True):
        references[name].check_greedy(result)
    assert compilation_count() == compiled
    assert_nothing_is_held(lora_llm)


@needs_cpu_kernels
def test_neither_a_neighbours_adapter_nor_a_slot_changes_a_bit(lora_llm, llm):
    params = greedy(prompt_logprobs=0)
    names = [None, "a", "b", None, "c", "a"]
    together = lora_llm.generate(PROMPTS, params, lora=names)
    for prompt, name, result in reversed([*zip(PROMPTS, names, together, strict=True)]):
        assert (lora_llm if name else llm).generate([prompt], params, lora=name) == [result]


def test_each_load_has_its_own_prefix_cache(lora_llm, folder, references):
    prompt = random_prompts(1, [21])

    def cached(name, expected=None):
        (result,) = lora_llm.generate(prompt, greedy(2), lora=name)
        references[expected or name].check_greedy(result)
        return result.cached_tokens

    assert [cached(name) for name in (None, "a", "b", "a", None)] == [0, 0, 0, 20, 20]
    lora_llm.load_lora("x", folder / "a")
    assert [cached("x", "a"), cached("x", "a")] == [0, 20]
    with pytest.raises(InvalidRequestError, match="'x' is loaded already"):
        lora_llm.load_lora("x", folder / "c")
    lora_llm.load_lora("x", folder / "c", replace=True)
    assert cached("x", "c") == 0
    lora_llm.unload_lora("x")


def test_a_request_finishes_with_an_adapter_that_is_unloaded(lora_llm, folder, references):
    client = lora_llm._client
    lora_llm.load_lora("x", folder / "c")
    client.call(Pause()).result()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lora_llm.generate, PROMPTS[:1], greedy(), lora="x")
        wait_until(lambda: client.stats().waiting)
        lora_llm.unload_lora("x")
        client.call(Resume())
    references["c"].check_greedy(*waiting.result())
    for call in lambda: lora_llm.generate("a", lora="x"), lambda: lora_llm.unload_lora("x"):
        with pytest.raises(InvalidRequestError, match="'x'"):
            call()


def test_adapters_outlast_sleep_and_an_update(lora_llm, byte_model, references):
    references["a"].check_greedy(*lora_llm.generate(PROMPTS[:1], greedy(), lora="a"))
    lora_llm.sleep(2)
    lora_llm.update_weights(byte_model)
    lora_llm.wake_up()
    references["a"].check_greedy(*lora_llm.generate(PROMPTS[:1], greedy(), lora="a"))


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3]},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [5]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"use_a_future_method": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_unsupported_option_is_refused_by_name(option, lora_llm, folder, tmp_path):
    shutil.copytree(folder / "a", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **option)
    with pytest.raises(InvalidRequestError, match=f"{next(iter(option))} = .* is not supported"):
        lora_llm.load_lora("x", tmp_path)
    assert "x" not in lora_llm._client.stats().adapters


def test_tensors_that_cannot_be_applied_are_refused(lora_llm, llm, byte_reference, tmp_path):
    def refused(message):
        with pytest.raises(InvalidRequestError, match=message):
            lora_llm.load_lora("x", tmp_path)

    refused("adapter_config.json")
    save_adapter(byte_reference, tmp_path, r=17)
    refused("its rank is 17, and --max-lora-rank is 16")
    with pytest.raises(InvalidRequestError, match="--enable-lora"):
        llm.load_lora("x", tmp_path)

    save_adapter(byte_reference, tmp_path, target_modules=["q_proj", "lm_head"])
    good = load_file(file := tmp_path / "adapter_model.safetensors")
    query = "base_model.model.model.layers.0.self_attn.q_proj"
    a, head = f"{query}.lora_A.weight", "base_model.model.lm_head.base_layer.weight"
    for change, message in [
        ({a: good[a][:, 1:].copy()}, "q_proj.lora_A.weight has shape .* trained for another"),
        ({a: good[a] * np.nan}, "NaN"),
        ({a.replace("layers.0", "layers.2"): good[a]}, "layers.2.* fits no linear layer"),
        ({f"{query}.base_layer.bias": np.ones(64, np.float32)}, "bias other than 'none'"),
        ({head: good[head] + np.eye(*good[head].shape, dtype=np.float32)}, "differs from the base"),
    ]:
        save_file(good | change, file)
        refused(message)
    file.rename(tmp_path / "adapter_model.bin")
    refused("only safetensors")


def test_saved_tables_are_compared_with_the_latest_weights(
    lora_llm, byte_model, byte_reference, tmp_path, caplog
):
    new = trained(byte_reference, tmp_path / "new")
    save_adapter(byte_reference, tmp_path / "stale", target_modules=["lm_head"])
    expected = save_adapter(new, tmp_path / "fresh", target_modules=["lm_head"])
    try:
        lora_llm.update_weights(tmp_path / "new")
        with pytest.raises(InvalidRequestError, match="differs from the base"):
            lora_llm.load_lora("x", tmp_path / "stale")
        lora_llm.load_lora("x", tmp_path / "fresh")
        assert "cannot be compared" not in caplog.text
        shutil.rmtree(tmp_path / "new")
        lora_llm.load_lora("x", tmp_path / "fresh", replace=True)
        lora_llm.update_weights(arrays_of(new))
        lora_llm.load_lora("x", tmp_path / "fresh", replace=True)
        assert caplog.text.count("cannot be compared") == 2
        expected.check_greedy(*lora_llm.generate(PROMPTS[:1], greedy(), lora="x"))
        lora_llm.unload_lora("x")
    finally:
        lora_llm.update_weights(byte_model)


def test_room_can_be_kept_on_some_modules_only(byte_model, folder, references, one_bucket):
    settings = SMALL | {"enable_lora": True, "lora_target_modules": ["v_proj", "down_proj"]}
    with LLM(byte_model, **settings) as llm:
        llm.load_lora("b", folder / "b")
        references["b"].check_greedy(*llm.generate(PROMPTS[:1], greedy(), lora="b"))
        with pytest.raises(InvalidRequestError, match="--lora-target-modules leaves out"):
            llm.load_lora("a", folder / "a")
    with pytest.raises(StartupError, match="has no 'vproj'; the nearest is 'v_proj'"):
        LLM(byte_model, **settings | {"lora_target_modules": ["vproj"]})


@pytest.mark.parametrize("form", ["alone", "beside its base", "converted"])
def test_an_adapter_as_the_model_is_applied_as_in_transformers(
    form, byte_model, byte_reference, folder, references, one_bucket, tmp_path
):
    model = shutil.copytree(folder / "c", tmp_path / "model")
    if form == "beside its base":
        shutil.copytree(byte_model, model, dirs_exist_ok=True)
        edit_json(model / "adapter_config.json", base_model_name_or_path="/gone")
    expected = with_model(byte_reference, AutoModelForCausalLM.from_pretrained(model))
    if form == "converted":
        run_in_process("convert", model, model := tmp_path / "converted")
    with LLM(model, **SMALL) as llm:
        (result,) = llm.generate(PROMPTS[:1], greedy())
        expected.check_greedy(result)
        references["c"].check_greedy(result)
        # An update leaves the engine as if it had started from that source.
        for source, name in (byte_model, None), (folder / "b", "b"):
            llm.update_weights(source)
            references[name].check_greedy(*llm.generate(PROMPTS[:1], greedy()))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_changes_no_token(method, byte_model, folder, references, one_bucket):
    speculation = {"method": method, "adaptive": False}
    speculation |= {"model": str(byte_model)} if method == "draft_model" else {}
    modules = {name: folder / name for name in OPTIONS}
    with LLM(byte_model, lora_modules=modules, speculative_config=speculation, **SMALL) as llm:
        names, prompts = ["a", None, "b"], [prompt * 3 for prompt in PROMPTS[:3]]
        for _ in range(2):
            for name, result in zip(
                names, llm.generate(prompts, greedy(40), lora=names), strict=True
            ):
                references[name].check_greedy(result)
            llm.sleep()
            llm.wake_up()
        assert llm._client.stats().accepted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_an_adapter_applies_on_top_of_int8(backend, byte_model, folder, references, one_bucket):
    settings = SMALL | {"quantization": "int8", "attention_backend": backend}
    with LLM(byte_model, lora_modules={"a": folder / "a"}, **settings) as llm:
        (result,) = llm.generate(PROMPTS[1:2], greedy(0, prompt_logprobs=0), lora="a")
    found, ids = [entry.logprob for entry in result.prompt_logprobs[1:]], PROMPTS[1]
    adapted, plain = (
        np.abs(references[name].logprobs(ids)[range(len(found)), ids[1:]] - found).mean()
        for name in ("a", None)
    )
    assert adapted < plain / 5
