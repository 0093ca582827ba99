"""Reads logprobs back from the device. A failure here costs the logprobs, never the text."""

import numpy as np

from ...sampling.ops.logprobs import TokenLogprobs

NOT_A_NUMBER = "the logprob is NaN"


def pack_logprobs(on_device: TokenLogprobs, sizes: np.ndarray) -> list[bytes]:
    """Returns `sizes` bytes for each leading row, as `logprob_bytes` lays them out.

    A row whose logprob is NaN gets none.
    """
    rows, alternatives = len(sizes), int(sizes.max()) // 8
    own, ids, values = (np.asarray(array)[:rows] for array in on_device)
    words = np.empty((rows, 1 + 2 * alternatives), np.float32)
    words[:, 0], words[:, 2::2] = own, values[:, :alternatives]
    words.view(np.int32)[:, 1::2] = ids[:, :alternatives]
    packed, starts = words.tobytes(), np.arange(rows) * words[0].nbytes
    ends = starts + sizes * ~np.isnan(own)
    return [packed[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
