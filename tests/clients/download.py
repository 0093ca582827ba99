"""Fetches the real model, since the tests then run with no network."""

from huggingface_hub import snapshot_download

from tests.conftest import REAL_MODEL

if __name__ == "__main__":
    snapshot_download(REAL_MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
