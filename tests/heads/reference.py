"""Each head's forward pass, from transformers' own layers, over whole sequences with no cache.

The modules are named as the checkpoints name them. Shapes are [batch, tokens, ...].
"""

import copy

import torch
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention


class Target:
    def __init__(self, model):
        self.model = model.eval().requires_grad_(False)
        self.text = getattr(model.model, "language_model", model.model)
        self.config = self.text.config

    def streams(self, tokens):
        """The input of each layer, and then that of the final norm."""
        found = []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0]))
            for module in (*self.text.layers, self.text.norm)
        ]
        self.text(tokens, use_cache=False)
        for hook in hooks:
            hook.remove()
        return found

    def continued(self, prompts, count):
        """The prompts, each followed by `count` greedy tokens."""
        tokens, new, cache = prompts, prompts, None
        for _ in range(count):
            output = self.model(new, cache=cache, use_cache=True)
            new, cache = output.logits[:, -1:].argmax(-1), output.cache
            tokens = torch.cat([tokens, new], dim=1)
        return tokens


def _causal(count, window=None):
    distance = torch.arange(count)[:, None] - torch.arange(count)
    hidden = (distance < 0) | (distance >= (window or count))
    return torch.zeros(1, 1, count, count).masked_fill(hidden, -torch.inf)


class Mtp(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.target, text = target, target.text
        config, hidden = copy.deepcopy(target.config), target.config.hidden_size
        config.layer_types = ["full_attention"] * config.num_hidden_layers
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(text.norm)(hidden, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = nn.ModuleList([type(text.layers[0])(config, 0)])

    def features(self, streams):
        return self.target.text.norm(streams[-1])

    def forward(self, features, ids):
        text, count = self.target.text, ids.shape[1]
        tokens = self.pre_fc_norm_embedding(text.embed_tokens(ids))
        x = self.fc(torch.cat([tokens, self.pre_fc_norm_hidden(features)], dim=-1))
        positions = torch.arange(count)[None]
        if hasattr(text.rotary_emb, "mrope_section"):  # text has one position on all three axes
            positions = positions.expand(3, 1, -1)
        cos_sin = text.rotary_emb(x, positions)
        return self.norm(self.layers[0](x, cos_sin, attention_mask=_causal(count)))

    def logits(self, x):
        return self.target.model.lm_head(x)


class Eagle3(nn.Module):
    """`taps` index `Target.streams`. `drafted` has the target's id of each of its own tokens."""

    def __init__(self, target, layer, taps, drafted=None, **options):
        super().__init__()
        self.target, self.taps, self.drafted, self.options = target, taps, drafted, options
        config = LlamaConfig(**layer, attn_implementation="eager")
        hidden, tapped, vocab = config.hidden_size, target.config.hidden_size, config.vocab_size

        def norm(size=hidden):
            return llama.LlamaRMSNorm(size, config.rms_norm_eps)

        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = norm()
        if options.get("qk_norm"):
            self.midlayer.self_attn = Qwen3Attention(config, 0)
        attention = self.midlayer.self_attn
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(attention, name).out_features
            setattr(attention, name, nn.Linear(2 * hidden, outputs, config.attention_bias))
        self.rotary, self.norm = llama.LlamaRotaryEmbedding(config), norm()
        self.window = layer.get("sliding_window")
        if taps:
            self.fc = nn.Linear(len(taps) * tapped, hidden, bias=False)
        if options.get("norm_before_fc"):
            self.input_norm = norm(len(taps) * tapped)
        if options.get("fc_norm"):
            self.fc_norm = nn.ModuleList(norm(tapped) for _ in taps)
        if options.get("own_embeddings"):
            self.embed_tokens = nn.Embedding(vocab, hidden)
        if drafted is not None:
            self.lm_head = nn.Linear(hidden, len(drafted), bias=False)
            self.register_buffer("d2t", drafted - torch.arange(len(drafted)))
            self.register_buffer("t2d", torch.isin(torch.arange(vocab), drafted))

    def features(self, streams):
        if not self.taps:
            return self.target.text.norm(streams[-1])
        tapped = [streams[tap] for tap in self.taps]
        if hasattr(self, "fc_norm"):
            tapped = [norm(each) for norm, each in zip(self.fc_norm, tapped, strict=True)]
        return self.fc(getattr(self, "input_norm", nn.Identity())(torch.cat(tapped, dim=-1)))

    def forward(self, features, ids):
        layer, count = self.midlayer, ids.shape[1]
        tokens = getattr(self, "embed_tokens", self.target.text.embed_tokens).weight[ids]
        normed = layer.hidden_norm(features)
        attended, _ = layer.self_attn(
            torch.cat([layer.input_layernorm(tokens), normed], dim=-1),
            self.rotary(features, torch.arange(count)[None]),
            _causal(count, self.window),
        )
        x = attended + (normed if self.options.get("norm_before_residual") else features)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x) if self.options.get("norm_output") else x

    def logits(self, x):
        x = x if self.options.get("norm_output") else self.norm(x)
        if self.drafted is None:
            return self.target.model.lm_head(x)
        logits = torch.full((*x.shape[:-1], len(self.t2d)), -torch.inf)
        logits[..., self.drafted] = self.lm_head(x)
        return logits


@torch.no_grad()
def draft(head, features, tokens, count):
    """Greedy drafts after `tokens`, and their logits. `features` are those of all but the last."""
    ids, drafts, logits = list(tokens[1:]), [], []
    for _ in range(count):
        x = head(features, torch.tensor([ids]))[:, -1:]
        logits.append(head.logits(x)[0, 0])
        drafts.append(int(logits[-1].argmax()))
        features, ids = torch.cat([features, x], dim=1), [*ids, drafts[-1]]
    return drafts, torch.stack(logits)
