"""What `update_weights` takes and refuses. transformers says what the new weights should give."""

import gc
import shutil
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from transformers import LlamaConfig, LlamaForCausalLM

from tests import families
from tests.conftest import SMALL
from tests.engine.helpers import greedy, random_prompts, run_in_process, slow
from tests.engine.live.conftest import arrays_of, trained
from tests.reference import Reference
from tests.tiny import SHAPE, edit_json
from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.loader import arrays, assemble
from tokenloom.sampling import InvalidRequestError

PROMPTS = random_prompts(0, [9, 40])
QUERY = "model.layers.1.self_attn.q_proj.weight"


def replies(llm):
    return [result.choices[0].logprobs for result in llm.generate(PROMPTS, greedy())]


def spread(array, mesh):
    """Shards the last axes, as the engine does for few of its tensors."""
    axes = [None] * array.ndim
    for axis, name in zip(range(array.ndim - 1, -1, -1), mesh.axis_names, strict=False):
        axes[axis] = None if array.shape[axis] % mesh.shape[name] else name
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


@pytest.mark.parametrize("form", ["folder", "converted", "numpy", "jax", "sharded", "torch"])
def test_an_update_compiles_nothing_and_clears_the_cache(form, live, new, new_model, tmp_path):
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"))
    source = {
        "folder": lambda: new_model,
        "converted": lambda: run_in_process("convert", new_model, tmp_path) or tmp_path,
        "numpy": lambda: arrays_of(new),
        "jax": lambda: jax.tree.map(jnp.asarray, arrays_of(new)),
        "sharded": lambda: jax.tree.map(lambda x: spread(x, mesh), arrays_of(new)),
        "torch": lambda: dict(new.model.named_parameters()),
    }[form]()
    replies(live)
    compiled = compilation_count()
    version = live.update_weights(source)
    for result in live.generate(PROMPTS, greedy()):
        new.check_greedy(result)
        assert result.cached_tokens == 0
        assert result.weight_version == result.choices[0].weight_version == version
    assert compilation_count() == compiled
    assert live.update_weights(source) == version + 1 == live.weight_version


def test_bfloat16_matrices_with_float32_norms_compile_nothing(live, new):
    given = {n: x.astype(jnp.bfloat16) if x.ndim > 1 else x for n, x in arrays_of(new).items()}
    compiled = compilation_count()
    live.update_weights(given)
    assert compilation_count() == compiled


def test_the_caller_keeps_its_arrays_and_may_overwrite_them(live, new):
    given = arrays_of(new)
    on_device = jax.tree.map(jnp.array, given)
    live.update_weights(on_device)
    assert all(np.array_equal(on_device[name], given[name]) for name in given)
    live.update_weights(given)
    for array in given.values():
        array[:] = np.nan
    new.check_greedy(*live.generate(PROMPTS[:1], greedy()))


@pytest.mark.parametrize(
    ("settings", "stored", "given"),
    [
        ({"dtype": "auto"}, "bfloat16", "float32"),
        slow({"dtype": "float32"}, "bfloat16", "float32"),
        slow({"quantization": "int8"}, "float32", "bfloat16"),
        slow({"dtype": "bfloat16", "attention_backend": "xla"}, "bfloat16", "float32"),
    ],
    ids=str,
)
def test_values_are_rounded_as_on_loading(
    settings, stored, given, byte_model, one_bucket, tmp_path
):
    import torch

    first = families.save(tmp_path / "first", "llama", byte_model, getattr(torch, stored))
    new = trained(Reference(first), tmp_path / "new")
    weights = {name: x.astype(jnp.dtype(given)) for name, x in arrays_of(new).items()}
    # With `auto`, a CPU keeps the checkpoint's type for its matrices, and float32 for the rest.
    kept = stored if settings.get("dtype") == "auto" else given
    for tensor in new.model.parameters():
        tensor.data = tensor.data.to(getattr(torch, kept if tensor.ndim == 2 else given))
    new.model.save_pretrained(tmp_path / "new")
    with LLM(first, **SMALL | settings) as llm:
        compiled = compilation_count()
        llm.update_weights(weights)
        assert compilation_count() == compiled
        updated = replies(llm)
    with LLM(tmp_path / "new", **SMALL | settings) as llm:
        assert updated == replies(llm)


@pytest.mark.parametrize("family", ["llama", *map(slow, ["gpt2", "gpt_oss", "qwen3_5_moe"])])
def test_arrays_move_from_device_to_device(family, family_model, one_bucket, tmp_path):
    """A CPU's arrays are taken for an accelerator's. Some families' are fused or transposed."""
    base, devices = Reference(family_model(family)), np.array(jax.devices())
    new = trained(base, tmp_path)
    meshes = [
        jax.make_mesh((2, 2), ("fsdp", "tp")),
        Mesh(devices[3::-1], ("x",)),
        Mesh(devices[:1], ("x",)),
        Mesh(devices[2:4], ("x",)),
    ]
    settings = SMALL | {"tensor_parallel_size": 4}
    with (
        jax.set_mesh(meshes[0]),
        LLM(family_model(family), **settings) as llm,
        patch.object(arrays, "HOST_PLATFORMS", ()),
    ):
        for mesh, reference in zip(
            meshes[: 4 if family == "llama" else 1], [new, base, new, base], strict=False
        ):
            given = {name: spread(x, mesh) for name, x in arrays_of(reference).items()}
            with patch.object(assemble, "host_to_device", side_effect=AssertionError):
                llm.update_weights(given)
                compiled = compilation_count()
                llm.update_weights(given)
            # An array keeps the copy that it makes on the host.
            assert all(each._npy_value is None for each in given.values())
            reference.check_greedy(*llm.generate(PROMPTS[:1], greedy()))
            assert compilation_count() == compiled


def test_an_update_needs_room_for_one_layer_at_most(one_bucket, tmp_path):
    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    def measuring(*args):
        module = assemble.assemble_group(*args)
        peaks.append(held())
        return module

    model = LlamaForCausalLM(LlamaConfig(**SHAPE | {"num_hidden_layers": 6}, vocab_size=1400))
    model.config.save_pretrained(tmp_path)
    given, peaks = {name: x.numpy() for name, x in model.state_dict().items()}, []
    layer = sum(array.nbytes for name, array in given.items() if ".layers.0." in name)
    assert given["lm_head.weight"].nbytes > 2 * layer
    with (
        LLM(tmp_path, load_format="dummy", **SMALL) as llm,
        patch("tokenloom.engine.runner.weight_updates.assemble_group", measuring),
    ):
        gc.collect()
        before = held()
        llm.update_weights(given)
        assert held() <= before
    assert len(peaks) == 7
    assert before < max(peaks) <= before + layer


def test_a_wrong_update_changes_nothing(live, new, new_model, piece_model, tmp_path):
    good, before = arrays_of(new), replies(live)
    donated = jnp.array(good[QUERY])
    donated.delete()
    shutil.copytree(new_model, other := tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.1)
    shutil.copytree(new_model, short := tmp_path / "short")
    (short / "model.safetensors").write_bytes((short / "model.safetensors").read_bytes()[:-9])
    run_in_process("convert", new_model, rounded := tmp_path / "int8", "--quantization", "int8")
    run_in_process("convert", new_model, partial := tmp_path / "partial")
    shutil.rmtree(partial / "weights/layer_1")
    lacking = {name: array for name, array in good.items() if name != QUERY}
    for source, message in [
        (lacking, f"{QUERY} is missing"),
        (lacking | {f"_{QUERY}": good[QUERY]}, f"the nearest is '_{QUERY}'"),
        (good | {"model.typo.weight": good[QUERY]}, "the model has no tensor model.typo.weight"),
        (good | {QUERY: good[QUERY][1:]}, rf"{QUERY} has shape \(63, 64\)"),
        (good | {QUERY: good[QUERY].astype(np.int32)}, "is int32"),
        (good | {QUERY: [1.0]}, "is a list, not an array"),
        (good | {QUERY: donated}, "has been deleted"),
        (good | {"lm_head.weight": good["lm_head.weight"] + 1}, "this head differs"),
        (tmp_path / "nowhere", "is not a folder"),
        (piece_model, "another model's: it differs in vocab_size"),
        (other, r"norm_eps \(0.1, not 1e-06\)"),
        (short, "cut short"),
        (rounded, "its weights are int8, and those that are served are floats"),
        (partial, "layer_1"),
        (None, "must be a path, or a mapping"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            live.update_weights(source, mode="abort")
    with pytest.raises(InvalidRequestError, match="mode"):
        live.update_weights(good, mode="later")
    results = live.generate(PROMPTS, greedy())
    assert [result.choices[0].logprobs for result in results] == before
    assert (results[1].weight_version, results[1].cached_tokens) == ("old", 36)


@pytest.mark.slow
def test_int8_takes_a_checkpoint_that_was_converted_to_it(
    byte_model, new, new_model, one_bucket, tmp_path
):
    run_in_process("convert", new_model, tmp_path, "--quantization", "int8")
    with LLM(byte_model, quantization="int8", **SMALL) as llm:
        before, compiled = replies(llm), compilation_count()
        llm.update_weights(tmp_path)
        converted = replies(llm)
        llm.update_weights(new_model)
        assert before != converted == replies(llm)
        assert compilation_count() == compiled
