"""Opens what drafts tokens for a model: its MTP head, an EAGLE-3 head, or a smaller model."""

from ...config import EngineConfig
from ...errors import StartupError
from ..checkpoint import Checkpoint
from .checkpoint import HeadCheckpoint, drafter_config, naming
from .eagle3 import Eagle3Checkpoint
from .mtp import open_mtp
from .vocabulary import check_same_ids

DrafterSource = Checkpoint | HeadCheckpoint | None


def open_drafter(config: EngineConfig, source: Checkpoint) -> DrafterSource:
    """The drafter's files, if it has any. Raises `StartupError` if it does not fit the model."""
    method = config.speculative_config and config.speculative_config.method
    if method == "draft_model":
        return open_draft_model(config, source)
    return open_head(config, source) if method in ("mtp", "eagle3") else None


def open_head(config: EngineConfig, target: Checkpoint) -> HeadCheckpoint:
    """Check that the `mtp` or `eagle3` head fits `target`. It fetches no weights."""
    assert config.speculative_config is not None
    if config.speculative_config.method == "mtp":
        return open_mtp(config, target)
    return Eagle3Checkpoint(drafter_config(config), target)


def open_draft_model(config: EngineConfig, target: Checkpoint) -> Checkpoint:
    """Check that the draft model has `target`'s token ids. It fetches no weights."""
    own = drafter_config(config)
    with naming(f"the model {own.model}"):
        draft = Checkpoint(own)
        if draft.adapter_files:
            raise StartupError("it has an adapter; merge that into its base, and draft with that")
        check_same_ids(draft, target)
    return draft
