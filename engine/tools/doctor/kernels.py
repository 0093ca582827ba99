"""The platform's attention backend against attention written out in NumPy."""

from collections.abc import Iterator

import jax
import numpy as np

from ...attention.self_test import FEW_TOKENS, SHORT_WINDOW, Case, draw_inputs, run_case, tolerance
from ...runner.backend_selector import backend_named
from .finding import Check, Finding

CASES = {
    "grouped heads": Case(32, 8, 128, "bfloat16"),
    "odd groups, small heads": Case(9, 3, 64, "float32", rows=FEW_TOKENS),
    "window and soft cap": Case(4, 2, 256, "bfloat16", window=SHORT_WINDOW, logit_softcap=2.0),
}


def plain_attention(case: Case) -> np.ndarray:
    """What `run_case` should give, in float64."""
    outputs = []
    for (cached, _), inputs in zip(case.rows, draw_inputs(case), strict=True):
        q, k, v = (each.astype(np.float64) for each in inputs)
        k, v = (each.repeat(case.heads // case.kv_heads, axis=1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q[cached:], k)
        if case.logit_softcap:
            scores = case.logit_softcap * np.tanh(scores / case.logit_softcap)
        age = np.arange(cached, len(k))[:, None] - np.arange(len(k))
        weights = np.exp(scores) * (age >= 0) * (age < (case.window or len(k)))
        outputs.append(np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v))
    return np.concatenate(outputs)


def checks() -> Iterator[Check]:
    platform = jax.default_backend()
    for name, case in CASES.items():

        def compare(case: Case = case) -> Finding:
            backend = backend_named("auto", 64 if platform == "tpu" else 16, platform)
            error = np.abs(run_case(backend, case) - plain_attention(case)).max()
            return Finding(f"{type(backend).__name__}'s error", float(error), tolerance(case))

        yield f"attention: {name}", compare
