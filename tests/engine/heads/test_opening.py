"""What a drafter's files must say, and the reason that is given when they do not fit the model."""

import json
import shlex
import shutil

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from tests import families, tiny
from tests.heads import checkpoints
from tests.heads.checkpoints import IDS, MTP_SHARD
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig, Numerics
from tokenloom.engine.distributed.sharding import AXIS
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.loader.heads import open_draft_model, open_head
from tokenloom.engine.models.tensors import methods_of, weight_groups
from tokenloom.engine.tools.convert import convert

XLA = Numerics("float32", "cpu")
LLAMA = families.CONFIGS["llama"] | {"num_hidden_layers": 32}
QWEN = families.CONFIGS["qwen3_5_text"]


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), (AXIS,))


def with_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def opened(model, method, drafter=None, speculation=None, **settings):
    speculation = {"method": method, "num_speculative_tokens": 2} | (speculation or {})
    speculation |= {"model": str(drafter)} if drafter else {}
    config = EngineConfig(model=str(model), speculative_config=speculation, **settings)
    return (open_draft_model if method == "draft_model" else open_head)(config, Checkpoint(config))


def tensors_of(source):
    return dict(source.reader()(weight_groups(source.head.arch)[0]))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    head = checkpoints.make_mtp(checkpoints.save_target(folder, "qwen3_5_text"))
    checkpoints.add_mtp(folder, checkpoints.mtp_tensors(head))
    return folder


@pytest.fixture
def headless(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "headless")
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    tiny.edit_json(index, weight_map={n: file for n, file in shards.items() if file != MTP_SHARD})
    return folder


def test_a_model_that_lost_its_head_takes_another_checkpoints_and_reads_only_that_shard(
    qwen, headless, tmp_path
):
    with pytest.raises(StartupError, match=r'no mtp\.\* tensors.*as "model"'):
        opened(headless, "mtp")
    others = shutil.ignore_patterns("model-0*")
    original = shutil.copytree(qwen, tmp_path / "original", ignore=others)
    found = tensors_of(opened(headless, "mtp", original))["merge.weight"]
    np.testing.assert_array_equal(found, load_file(qwen / MTP_SHARD)["mtp.fc.weight"])


def test_a_head_of_floats_in_a_quantised_checkpoint_is_planned_as_floats(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "gptq")
    stated = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    tiny.edit_json(folder / "config.json", quantization_config=stated)
    arch = opened(folder, "mtp").head.arch
    assert not methods_of(arch, arch.layers[0])
    arch = opened(folder, "mtp", load_format="dummy").head.arch
    assert "query" in methods_of(arch, arch.layers[0])


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_a_convert_keeps_a_quantised_head(qwen, tmp_path, quantization):
    model, out = shutil.copytree(qwen, tmp_path / "model"), tmp_path / "out"
    if quantization == "fp8":
        checkpoints.add_mtp(model, checkpoints.in_fp8(model, load_file(qwen / MTP_SHARD)))
    convert(EngineConfig(model=str(model), quantization=quantization), str(out), overwrite=False)
    found, expected = (
        opened(each, "mtp", quantization=quantization if each == model else None)
        for each in (out, model)
    )
    assert found.resolve() == expected.resolve()
    assert found.head.arch.layers[0].methods
    loaded = (source.load(XLA, mesh_of(1)).leaves for source in (found, expected))
    for one, other in zip(*loaded, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.slow
def test_a_convert_keeps_a_head_of_floats_and_goes_on_without_a_broken_one(qwen, tmp_path, caplog):
    model, out = shutil.copytree(qwen, tmp_path / "model"), tmp_path / "out"
    convert(EngineConfig(model=str(model)), str(out), overwrite=False)
    np.testing.assert_equal(tensors_of(opened(out, "mtp")), tensors_of(opened(qwen, "mtp")))
    save_file(load_file(qwen / MTP_SHARD) | {"mtp.fc.weight": torch.ones(4, 4)}, model / MTP_SHARD)
    convert(EngineConfig(model=str(model)), str(out), overwrite=True)
    assert "The MTP head is left out" in caplog.text
    with pytest.raises(StartupError, match=r'converted without its head.*as "model"'):
        opened(out, "mtp")
    assert opened(out, "mtp", qwen).resolve().taps == (3,)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (LLAMA, "not LlamaForCausalLM's"),
        (QWEN | {"mtp_num_hidden_layers": 0}, "has no head"),
        (QWEN | {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers is 2"),
        (QWEN | {"mtp_use_dedicated_embeddings": True}, "dedicated"),
        (QWEN | {"hidden_size": 128}, r"hidden size and vocabulary are \(128, 371\)"),
    ],
)
def test_an_mtp_head_that_does_not_fit_is_refused(qwen, tmp_path, config, reason):
    with pytest.raises(StartupError, match=f"cannot draft with the MTP head of .*{reason}"):
        opened(qwen, "mtp", with_config(tmp_path, config))


def eagle3_of(folder, target=LLAMA, settings=None, **changes):
    head = LLAMA | {"num_hidden_layers": 1, "draft_vocab_size": 100} | changes
    model, head = with_config(folder / "target", target), with_config(folder / "head", head)
    return opened(model, "eagle3", head, **settings or {})


@pytest.mark.parametrize(
    "config", [{}, {IDS: [16, 2, 29]}, {"eagle_config": {IDS: [1, 15, 28]}}], ids=str
)
def test_each_spelling_of_the_usual_layers_gives_the_same_taps(tmp_path, config):
    assert eagle3_of(tmp_path, **config).head.taps == (2, 16, 29)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_size": 128}, "hidden size of 128, and the model's is 64"),
        ({"vocab_size": 400}, "vocabulary of 400, and the model's is 371"),
        ({"draft_vocab_size": 400}, "draft_vocab_size"),
        ({"num_hidden_layers": 30}, "the method is draft_model"),
        ({IDS: [2, 18, 33]}, "different layers of the model's 32"),
        ({IDS: [2, 2, 9]}, "different layers"),
        ({IDS: "2, 3"}, "list of integers"),
        ({"target": LLAMA | {"num_hidden_layers": 6}}, "6 layers are too few"),
        ({"speculators_model_type": "dflash"}, "dflash"),
        ({"parallel_drafting": True}, "parallel_drafting"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"eagle_config": {"parallel_draft_step": 3}}, "parallel_draft_step"),
        ({"eagle_config": "yes"}, "cannot be used"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
    ],
    ids=str,
)
def test_an_eagle3_head_that_does_not_fit_is_refused(tmp_path, changes, reason):
    with pytest.raises(StartupError, match=f"cannot draft with the EAGLE-3 head .*{reason}"):
        eagle3_of(tmp_path, **changes)


def test_a_mesh_that_the_head_does_not_divide_among_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"6 heads .* 4 devices; .* may be 1, 2$"):
        eagle3_of(tmp_path, num_attention_heads=6).abstract(XLA, mesh_of(4))


def test_random_heads_need_no_weights(tmp_path):
    dummy = {"load_format": "dummy", "quantization": "int8"}
    mtp = opened("random", "mtp", architecture=json.dumps(QWEN), **dummy)
    for source in mtp, eagle3_of(tmp_path, settings=dummy):
        leaves = source.load(XLA, mesh_of(1)).leaves
        assert all(np.isfinite(leaf).all() for leaf in leaves)
        assert {leaf.dtype.name for leaf in leaves if leaf.ndim > 1} == {"int8"}
        assert source.bytes_to_fetch() == 0


@pytest.fixture
def eagle3(tmp_path):
    target = checkpoints.save_target(tmp_path / "target", "llama")
    layer = checkpoints.eagle3_layer(target)
    head = checkpoints.make_eagle3(target, layer, [0, 1, 2], torch.arange(0, 300, 3))
    folder = checkpoints.save_eagle3(tmp_path / "head", head, layer, **{IDS: [0, 1, 2]})
    return opened(tmp_path / "target", "eagle3", folder), folder, head.state_dict()


def test_the_command_that_the_error_gives_for_a_pickle_makes_it_readable(eagle3, monkeypatch):
    source, folder, tensors = eagle3
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="is a pickle") as refusal:
        source.resolve()
    monkeypatch.chdir(folder)
    exec(shlex.split(str(refusal.value).partition("run: python -c ")[2])[0])
    np.testing.assert_array_equal(tensors_of(source)["merge.weight"], tensors["fc.weight"])


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("d2t", None, "no tensor d2t"),
        ("d2t", torch.full((100,), 300), "different tokens below 371"),
        ("d2t", -torch.arange(100), "different tokens"),
        ("midlayer.hidden_norm.weight", None, "EAGLE-1"),
        ("fc.weight", torch.zeros(64, 128), r"fc.weight has shape \(64, 128\)"),
    ],
)
def test_eagle3_tensors_that_do_not_fit_are_refused(eagle3, name, tensor, reason):
    source, folder, tensors = eagle3
    changed = {key: each for key, each in (tensors | {name: tensor}).items() if each is not None}
    save_file(changed, folder / "model.safetensors")
    with pytest.raises(StartupError, match=f"cannot draft with the EAGLE-3 head .*{reason}"):
        source.resolve()


def with_special_tokens(model, folder, *tokens):
    shutil.copytree(model, folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)
    tiny.edit_json(folder / "config.json", vocab_size=len(tokenizer) + 32)
    return folder


def test_a_draft_model_may_differ_in_its_padding_and_its_extra_tokens(byte_model, tmp_path):
    """The second pair differs as Llama 3 and 3.1 do."""
    old = with_special_tokens(byte_model, tmp_path / "old", "<|reserved_0|>", "<|reserved_1|>")
    new = with_special_tokens(byte_model, tmp_path / "new", "<|tool|>", "<|reserved_0|>")
    for model, drafter in (byte_model, new), (new, old), (new, byte_model):
        assert opened(model, "draft_model", drafter).folder == drafter


def test_a_draft_model_with_other_ids_is_refused(byte_model, piece_model, tmp_path):
    with pytest.raises(StartupError, match=r"cannot draft with the model .* tokenizer differs"):
        opened(byte_model, "draft_model", piece_model)
    one = with_special_tokens(byte_model, tmp_path / "one", "<|a|>", "<|b|>")
    other = with_special_tokens(byte_model, tmp_path / "other", "<|b|>", "<|a|>")
    with pytest.raises(StartupError, match=r"in 2 tokens: '<\|a\|>' has id 353 in it, and id 352"):
        opened(one, "draft_model", other)
    with pytest.raises(StartupError, match="vocab_size is 371 and the model's is 352"):
        opened(byte_model, "draft_model", with_config(tmp_path / "bare", LLAMA))


def test_a_draft_model_takes_the_targets_dtype_and_not_its_other_settings(byte_model):
    settings = {"dtype": "bfloat16", "hf_overrides": {"max_position_embeddings": 99}}
    draft = opened(byte_model, "draft_model", byte_model, quantization="int8", **settings)
    assert (draft.dtype, draft.quantization, draft.arch.context_length) == ("bfloat16", None, 512)
    asked = opened(byte_model, "draft_model", byte_model, {"quantization": "int8"})
    assert asked.quantization == "int8"
