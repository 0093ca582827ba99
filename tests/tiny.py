"""Tiny random models, saved by transformers, that between them differ in every way we know matters.

`byte_level` is shaped like SmolLM2. `sentencepiece` has byte fallback, a BOS that both its template
and its tokenizer add, several end tokens, untied embeddings, biases, llama3 rotary scaling, sharded
weights, and more logits than tokens (neither a multiple of 32).
"""

import json
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CORPUS = [
    "the quick brown fox jumps over the lazy dog, and then the dog sleeps in the warm sun.",
    'a list: {"name": "ada", "age": 36, "tags": [true, false, null]}\n',
    "one two three four five six seven eight nine ten; user and assistant and system say hello",
]
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # large enough that the context decides the next token
}


def _save_model(folder, **config):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, **config))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # transformers starts these at values that would hide a mix-up
            parameter.data = torch.randn_like(parameter) * 0.2 + ("norm" in name)
    model.save_pretrained(
        folder, max_shard_size="1GB" if model.config.tie_word_embeddings else 200_000
    )


def byte_level(folder):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=352,
        special_tokens=["<|end|>", "<|note|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    _save_model(
        folder,
        vocab_size=len(tokenizer),
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    return folder


def sentencepiece(folder):
    specials = ["<unk>", "<s>", "</s>", "<turn>", "<tool>"]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=100, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    names = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {name: index for index, name in enumerate(names)}
    merges = [tuple(pair) for pair in learnt["merges"]]

    core = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    core.add_special_tokens(specials)
    core.pre_tokenizer = learner.pre_tokenizer
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    rope = {"rope_type": "llama3", "rope_theta": 5000.0, "factor": 8.0}
    rope |= {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    _save_model(
        folder,
        vocab_size=len(tokenizer) + 40,
        tie_word_embeddings=False,
        attention_bias=True,
        mlp_bias=True,
        head_dim=24,
        rope_parameters=rope,
        eos_token_id=3,
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    return folder


def reciter(folder, scripts, template, special=()):
    """A model that, after a cue, writes the cue's script and ends. Each string is one token.

    It sees only its last token, so a string must have the same successor wherever it stands.
    """
    byte_level(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, chat_template=template)
    steps = [
        pair for cue, script in scripts.items() for pair in pairwise([cue, *script, "<|end|>"])
    ]
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens([text for text, _ in steps if text not in special])
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(**SHAPE, vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=None)
    model = LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    assert len(dict(steps)) == len(set(steps))
    for state, pair in enumerate(dict(steps).items()):
        this, following = tokenizer.convert_tokens_to_ids(list(pair))
        model.model.embed_tokens.weight[this, state] = 1
        model.lm_head.weight[following, state] = 10
    model.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
