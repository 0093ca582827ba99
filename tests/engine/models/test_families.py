import json
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests import families
from tests.conftest import SMALL
from tests.engine.helpers import (
    greedy,
    needs_cpu_kernels,
    random_prompts,
    run_in_process,
    slow,
)
from tests.families import llama
from tests.reference import Reference, check_entry
from tests.tiny import CORPUS, edit_json
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.models.registry import identify
from tokenloom.engine.tokenizer.tokenizer import Tokenizer


def check_against_transformers(llm, reference, prompts):
    """Through chunked prefill, paged decode, and then the prefix cache."""
    for result in llm.generate(prompts, greedy(prompt_logprobs=2)):
        reference.check_greedy(result)
        rows = reference.logprobs(result.prompt_token_ids)
        for entry, row in zip(result.prompt_logprobs[1:], rows, strict=False):
            check_entry(entry, row)
    again = llm.generate([[*prompt, 7, 8] for prompt in prompts], greedy())
    assert again[-1].cached_tokens > 4 * families.WINDOW
    for result in again:
        reference.check_greedy(result)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_files_are_read_exactly(dtype, byte_model, tmp_path, one_bucket):
    model = families.save(tmp_path, "mixtral", byte_model, dtype)
    with LLM(model, **SMALL) as llm:
        check_against_transformers(llm, Reference(model), random_prompts(0, [50]))


@needs_cpu_kernels
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "mixed"])
def test_by_default_a_cpu_keeps_weights_as_stored_and_loses_nothing(
    dtype, byte_model, tmp_path, one_bucket
):
    stored = getattr(torch, dtype, torch.bfloat16)
    model = families.save(tmp_path / "model", "mixtral", byte_model, stored)
    if dtype == "mixed":  # config.json still says bfloat16
        shard = max(model.glob("*.safetensors"))
        save_file({k: v.astype("float32") * 1.001 for k, v in load_file(shard).items()}, shard)
    run_in_process("convert", model, tmp_path / "converted")
    for folder in model, tmp_path / "converted":
        with LLM(folder, **SMALL | {"dtype": "auto"}) as llm:
            (result,) = llm.generate(random_prompts(0, [50]), greedy())
            executor = llm._client.core.runner.executor
        Reference(model).check_greedy(result, tolerance=1e-4)
        matrices = {leaf.dtype.name for leaf in executor.weights.embed_and_head if leaf.ndim > 1}
        assert matrices == {dtype.replace("mixed", "float32")}
        assert executor.caches[0][0].dtype.itemsize == 4


def test_tied_embeddings_may_be_stored_as_the_head(
    byte_model, byte_reference, tmp_path, one_bucket
):
    model = shutil.copytree(byte_model, tmp_path / "model")
    tensors = load_file(byte_model / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, model / "model.safetensors")
    with LLM(model, **SMALL) as llm:
        check_against_transformers(llm, byte_reference, random_prompts(0, [50]))


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "auto"), slow("gemma2", "float32"), slow("gpt2", "float32")]
)
def test_a_tied_config_with_its_own_head_loads_as_in_transformers(
    family, dtype, byte_model, tmp_path, one_bucket
):
    model = families.save(tmp_path / "model", family, byte_model, tie_word_embeddings=False)
    edit_json(model / "config.json", tie_word_embeddings=True)
    reference = Reference(model)
    assert not torch.equal(
        *(m.weight for m in (reference.model.lm_head, reference.model.get_input_embeddings()))
    )
    run_in_process("convert", model, converted := tmp_path / "converted")
    assert json.loads((converted / "config.json").read_text())["tie_word_embeddings"] is False
    edit_json(converted / "config.json", tie_word_embeddings=True)
    for folder in model, converted:
        with LLM(folder, **SMALL | {"dtype": dtype}) as llm:
            check_against_transformers(llm, reference, random_prompts(0, [50]))


def test_a_stored_head_that_repeats_the_embeddings_is_held_once(byte_model, tmp_path):
    model = shutil.copytree(byte_model, tmp_path / "model")
    tensors = load_file(byte_model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, model / "model.safetensors")
    assert Checkpoint(EngineConfig(model=str(model))).reader().arch.tied_embeddings


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("stored", ["rope_scaling", "rope_parameters"])
def test_overridden_scaling_keeps_the_models_rotary_base(stored, spelling, tmp_path):
    config = transformers.AutoConfig.for_model("qwen3", max_position_embeddings=128).to_dict()
    linear = {"rope_type": "linear", "factor": 2.0, "rope_theta": 777.0}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"rope_parameters": None, stored: linear})
    )
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    arch = Checkpoint(EngineConfig(model=str(tmp_path), hf_overrides={spelling: yarn})).arch
    expected = transformers.Qwen3Config(
        **config | {"rope_parameters": yarn | {"rope_theta": 777.0}}
    )
    frequencies, _ = ROPE_INIT_FUNCTIONS["yarn"](expected, "cpu")
    assert arch.layers[0].mixer.rotary.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5)
    assert arch.context_length == 512


def test_a_sentencepiece_model_is_tokenizer_enough(byte_model, tmp_path):
    shutil.copy(byte_model / "config.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with (tmp_path / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 340, "byte_fallback": True}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=file, **options
        )
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    text = "the lazy fox sleeps in Zürich"
    assert Tokenizer.load(tmp_path, None).encode(text) == reference.encode(text)


def test_a_processors_chat_template_is_the_last_resort(byte_model, tmp_path):
    model = shutil.copytree(byte_model, tmp_path / "model")
    (model / "chat_template.json").write_text('{"chat_template": "<{{ messages[0].content }}>"}')

    def render(template=None):
        return Tokenizer.load(model, template).render([{"role": "user", "content": "hi"}])

    assert render() == "user: hi<|end|>"
    (model / "chat_template.jinja").unlink()
    assert render() == "<hi>"
    (model / "chat_template.json").write_text("[]")
    with pytest.raises(StartupError, match=r"chat_template\.json"):
        render()
    assert render("{{ 1 }}") == "1"


@pytest.mark.real_model
def test_real_gpt2_weights(one_bucket):
    reference = Reference("distilbert/distilgpt2")
    text = "The lighthouse keeper counted 412 ships that winter, and wrote each name in a book. "
    prompts = [reference.tokenizer.encode(text * times) for times in (1, 5)]
    with LLM("distilbert/distilgpt2", **SMALL, kv_cache_tokens=1024) as llm:
        check_against_transformers(llm, reference, prompts)


SIZES = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 30, "vocab_size": 100}
SIZES |= {"num_attention_heads": 32}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
GEMMA3 = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 1024}


@pytest.mark.parametrize(
    ("family", "old"),
    [
        *((family, SIZES) for family in llama.CONFIGS if family not in ("gemma3", "gpt2")),
        ("llama", SIZES | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", SIZES | {"rope_theta": 1e6, "rope_scaling": YARN, "use_sliding_window": True}),
        ("qwen3_moe", SIZES | {"num_experts": 16, "decoder_sparse_step": 2}),
        ("gemma3_text", GEMMA3 | {"rope_local_base_freq": 99.0, "sliding_window_pattern": 3}),
        ("gemma3", {"text_config": GEMMA3 | {"hidden_size": 2560, "num_hidden_layers": 34}}),
        ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 100}),
    ],
)
def test_an_old_or_sparse_config_means_what_transformers_makes_of_it(family, old):
    new = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(old))).to_dict()
    assert identify(old | {"model_type": family}) == identify(new)


@pytest.mark.parametrize(
    ("family", "stated", "scaling", "context"),
    [
        ("llama", 4096, {"type": "linear", "factor": 4.0}, 16_384),
        ("qwen2", 32_768, YARN, 131_072),
        ("qwen2", 131_072, YARN, 131_072),
        ("gemma3_text", 131_072, GEMMA3["rope_scaling"], 131_072),
    ],
)
def test_rotary_scaling_stretches_the_context_as_in_vllm(family, stated, scaling, context):
    config = {"model_type": family, "max_position_embeddings": stated, "rope_scaling": scaling}
    assert identify(SIZES | config)[1].context_length == context


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("gemma3", {"text_config": {"is_causal": False}}, "is_causal"),
        ("mistral", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ("gemma3", {"text_config": {"per_layer_config": {"1": {"head_dim": 8}}}}, "per_layer"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_value_that_would_change_the_numbers_is_refused_by_name(family, change, named):
    with pytest.raises(StartupError, match=named):
        identify(families.CONFIGS[family] | change | {"model_type": family})
