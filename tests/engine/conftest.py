import functools

import pytest

from tests import families
from tests.conftest import SMALL
from tokenloom.engine import LLM


@pytest.fixture(scope="session")
def llm(byte_model):
    with LLM(byte_model, **SMALL) as engine:
        yield engine


@pytest.fixture(scope="session")
def piece_llm(piece_model):
    with LLM(piece_model, **SMALL) as engine:
        yield engine


@pytest.fixture(scope="session")
def cramped_llm(byte_model):
    """Its pool holds about two of the tests' requests, so a full batch must preempt."""
    with LLM(byte_model, kv_cache_tokens=128, **SMALL) as engine:
        yield engine


@pytest.fixture(scope="session")
def family_model(tmp_path_factory, byte_model):
    @functools.cache
    def saved(family):
        return families.save(tmp_path_factory.mktemp(family), family, byte_model)

    return saved
