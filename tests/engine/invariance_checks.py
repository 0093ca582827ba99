"""Whether an attention backend gives a token the same bits however its row is cut and batched."""

from dataclasses import replace

import numpy as np

from tokenloom.engine.attention.self_test import plain_attention, run_case, tolerance


def differing_cuts(backend, case, context):
    """The first row's last token is attended as a decode, and at the end of chunks of other sizes.

    A row's inputs are drawn from its end, so they are the same in each. All pad to 64 tokens.
    """
    found = []
    for new, others in (1, [(40, 1), (3, 35)]), (9, [(context + 150, 25)]), (50, []):
        own = replace(case, rows=((context - new, new), *others))
        out = run_case(backend, own)
        np.testing.assert_allclose(out, plain_attention(own), atol=tolerance(own))
        found.append(out[new - 1])
    return sum(not np.array_equal(found[0], each) for each in found[1:])
