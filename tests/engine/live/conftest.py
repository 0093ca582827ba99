import copy

import pytest
import torch

from tests.adapters import with_model
from tests.conftest import SMALL
from tokenloom.engine import LLM


def trained(reference, folder, seed=1):
    """A `Reference` with other weights, which are saved in `folder` too."""
    torch.manual_seed(seed)
    model = copy.deepcopy(reference.model)
    for tensor in model.parameters():
        tensor.data += torch.randn_like(tensor) * 0.05
    model.save_pretrained(folder)
    reference.tokenizer.save_pretrained(folder)
    return with_model(reference, model)


def arrays_of(reference):
    return {name: tensor.numpy().copy() for name, tensor in reference.model.state_dict().items()}


@pytest.fixture(scope="session")
def new_model(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.fixture(scope="session")
def new(byte_reference, new_model):
    return trained(byte_reference, new_model)


@pytest.fixture(scope="session")
def live_engine(byte_model):
    with LLM(byte_model, **SMALL) as llm:
        yield llm


@pytest.fixture
def live(live_engine, byte_model, new):
    """An engine that is awake, and has the first weights under the version "old"."""
    live_engine.wake_up()
    live_engine.update_weights(byte_model, version="old")
    return live_engine
