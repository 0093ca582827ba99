"""Trains a tiny head on the greedy text of a tiny random target, in a second or two.

The target's first layer mixes the last two tokens, and its later layers look further back only
faintly. So a head can learn its text, but not from the last token alone, and never perfectly: steps
accept any number of drafts.
"""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

from tests.heads import checkpoints
from tests.heads.reference import Eagle3, Mtp

VOCAB = 12
_TAPS = [1, 2, 3]
_PROMPT, _REPLY = 12, 20


class Trained(NamedTuple):
    model: Path
    speculation: dict[str, Any]  # its `method`, and its `model` if it has one
    head: Eagle3 | Mtp
    control: Eagle3 | Mtp  # the head before its training


def texts(target, seed, count):
    """Random prompts with their greedy replies."""
    generator = torch.Generator().manual_seed(seed)
    return target.continued(torch.randint(VOCAB, (count, _PROMPT), generator=generator), _REPLY)


def predict(head, streams, tokens):
    """The first draft pass's logits for each token of the replies, and those tokens."""
    x = head(head.features(streams)[:, :-2], tokens[:, 1:-1])
    return head.logits(x[:, _PROMPT - 2 :]), tokens[:, _PROMPT:]


def train(head, steps=60):
    tokens = texts(head.target, 0, 128)
    streams = head.target.streams(tokens)
    optimiser = torch.optim.Adam(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(tokens), (16,))
        features, ids = head.features([x[rows] for x in streams])[:, :-2], tokens[rows, 1:-1]
        first = head(features, ids)
        # The head also learns to go on from its own results, as later draft passes do.
        second = head(torch.cat([features[:, :1], first[:, :-1]], dim=1), ids)
        logits = head.logits(torch.cat([first, second])[:, _PROMPT - 2 :]).clamp(min=-100)
        optimiser.zero_grad()
        cross_entropy(
            logits.flatten(0, 1), tokens[rows, _PROMPT:].repeat(2, 1).flatten()
        ).backward()
        optimiser.step()
        schedule.step()
    return head


def _save_target(folder, family, **changes):
    target = checkpoints.save_target(folder, family, vocab_size=VOCAB, **changes)
    for name, tensor in target.text.layers.named_parameters():
        if name.endswith("A_log"):  # the state forgets at once
            tensor.fill_(3)
        if name.endswith("o_proj.weight") and not name.startswith("0."):
            tensor *= 0.1
    shutil.rmtree(folder)
    target.model.save_pretrained(folder)
    return target


def trained_mtp(folder):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    target = _save_target(folder, "qwen3_5_text", linear_conv_kernel_dim=2, **layers)
    control, head = checkpoints.make_mtp(target), train(checkpoints.make_mtp(target))
    checkpoints.add_mtp(folder, checkpoints.mtp_tensors(head))
    return Trained(folder, {"method": "mtp"}, head, control)


def trained_eagle3(folder):
    model = folder / "target"
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", *["full_attention"] * 3]}
    target = _save_target(model, "qwen2", sliding_window=2, **layers)
    counts = torch.bincount(texts(target, 0, 32)[:, _PROMPT:].flatten(), minlength=VOCAB)
    layer, drafted = checkpoints.eagle3_layer(target), counts.topk(VOCAB - 2).indices.sort().values
    control, head = (checkpoints.make_eagle3(target, layer, _TAPS, drafted) for _ in range(2))
    checkpoints.save_eagle3(folder / "head", train(head), layer, **{checkpoints.IDS: _TAPS})
    return Trained(model, {"method": "eagle3", "model": str(folder / "head")}, head, control)
