"""gpt-oss."""

from tests.families.shapes import SHAPE, WINDOW, YARN

CONFIGS = {
    # Gates and ups have a spread of about 1.2, so this limit cuts off many of them.
    "gpt_oss": SHAPE
    | {"head_dim": 16, "sliding_window": WINDOW, "rope_parameters": YARN | {"truncate": False}}
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 1.0, "swiglu_alpha": 1.4}
}
