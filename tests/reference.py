"""What the right answer is, according to transformers and plain NumPy."""

import numpy as np
import torch
import transformers
from scipy.special import log_softmax

from tests.families import auto_class


def processed_logprobs(logits, params, prompt=(), output=(), banned=()):
    """The distribution that one row should be drawn from, in float64."""
    scores = torch.tensor(np.asarray(logits), dtype=torch.float64)[None]
    seen = torch.tensor([[*prompt, *output]], dtype=torch.long)
    if params.repetition_penalty is not None:
        penalty = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        scores = penalty(seen, scores)
    row = scores[0].numpy()
    counts = np.bincount(np.array(output, int), minlength=len(row))
    row -= (params.frequency_penalty or 0) * counts + (params.presence_penalty or 0) * (counts > 0)
    for token, amount in (params.logit_bias or {}).items():
        row[token] += -np.inf if amount == -100 else amount
    if params.allowed_token_ids is not None:
        row[np.setdiff1d(np.arange(len(row)), params.allowed_token_ids)] = -np.inf
    row[list(banned)] = -np.inf

    if params.temperature == 0:
        return np.where(np.arange(len(row)) == row.argmax(), 0, -np.inf)
    stages = [transformers.TemperatureLogitsWarper(params.temperature or 1.0)]
    if (params.top_k or 0) > 0:
        stages.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p is not None:
        stages.append(transformers.TopPLogitsWarper(params.top_p))
    if params.min_p:
        stages.append(transformers.MinPLogitsWarper(params.min_p))
    return log_softmax(transformers.LogitsProcessorList(stages)(seen, scores)[0].numpy())


class Reference:
    """A model run by transformers in float32."""

    def __init__(self, model):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = auto_class(transformers.AutoConfig.from_pretrained(model)).from_pretrained(
            model,
            dtype=torch.float32,
            attn_implementation="eager",  # the others drop soft caps
        )

    def logits(self, tokens):
        """Row i predicts token i + 1."""
        with torch.no_grad():
            return self.model(torch.tensor([list(tokens)])).logits[0].numpy()

    def logprobs(self, tokens):
        return log_softmax(self.logits(tokens).astype(np.float64), axis=-1)

    def chat_ids(self, messages, **options):
        options = {"add_generation_prompt": True, "return_dict": False} | options
        return self.tokenizer.apply_chat_template(messages, **options)

    def check_greedy(self, result, tolerance=2e-3):
        """Each token is the best one after those before it, and has the same logprobs."""
        prompt, (choice,) = result.prompt_token_ids, result.choices
        assert choice.token_ids, choice.error
        expected = self.logprobs(prompt + choice.token_ids)[len(prompt) - 1 : -1]
        assert choice.token_ids == expected[:, : len(self.tokenizer)].argmax(axis=-1).tolist()
        for entry, row in zip(choice.logprobs, expected, strict=True):
            check_entry(entry, row, tolerance)


def check_entry(entry, expected, tolerance=2e-3):
    """A `TokenLogprob` against the whole row of logprobs."""
    assert abs(entry.logprob - expected[entry.token_id]) < tolerance
    values = list(entry.top.values())
    np.testing.assert_allclose(values, expected[list(entry.top)], atol=tolerance)
    np.testing.assert_allclose(values, np.sort(expected)[::-1][: len(values)], atol=tolerance)
