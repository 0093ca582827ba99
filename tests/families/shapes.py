"""What the tiny configs have in common."""

from tests import tiny

WINDOW = 9
SHAPE = tiny.SHAPE | {"vocab_size": 371, "num_attention_heads": 8}  # heads for eight devices
TOKENS = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
