"""The real model, served with no flags."""

import datetime
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jax
import pydantic
import pytest

from tests.conftest import REAL_MODEL
from tests.server.process import serving

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with serving(REAL_MODEL, tmp_path_factory.mktemp("real")) as running:
        compiled = running.metric("tokenloom:compilations_total")
        yield running
        assert running.metric("tokenloom:compilations_total") == compiled


def test_it_answers_a_question(real):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = real.client.chat.completions.create(model="m", messages=messages, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"


def test_characters_split_over_tokens_arrive_whole(real):
    messages = [
        {"role": "user", "content": "Repeat."},
        {"role": "assistant", "content": "語😀" * 9},
    ]
    arguments = {"model": "m", "messages": messages, "temperature": 0, "logprobs": True}
    arguments |= {"max_tokens": 15, "extra_body": {"continue_final_message": True}}
    (whole,) = real.client.chat.completions.create(**arguments).choices
    chunks = [c.choices[0] for c in real.client.chat.completions.create(stream=True, **arguments)]
    text, raw = whole.message.content, b"".join(bytes(e.bytes) for e in whole.logprobs.content)
    assert text.startswith("語😀語😀")
    assert "\ufffd" not in text
    assert "".join(chunk.delta.content for chunk in chunks) == text == raw.decode(errors="ignore")
    assert "" in [chunk.delta.content for chunk in chunks[1:]]


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia", "Africa"]
    is_capital: bool
    founded: int | None = pydantic.Field(ge=0, le=2100)


class Trip(pydantic.BaseModel):
    start: datetime.date
    cities: list[City] = pydantic.Field(min_length=1, max_length=2)


def test_the_sdks_parse_returns_pydantic_objects(real):
    def parse(model, text):
        messages = [{"role": "user", "content": text}]
        reply = real.client.chat.completions.parse(
            model="m", messages=messages, response_format=model, temperature=0, max_tokens=300
        )
        return reply.choices[0].message.parsed

    assert parse(City, "Describe the city of Paris in JSON.").name == "Paris"
    assert isinstance(parse(Trip, "Plan a trip to Rome in JSON.").cities[0], City)


def test_peak_memory_on_a_cpu_is_within_weights_cache_and_one_and_a_half_gigabytes(real):
    log = real.log.read_text()
    if sys.platform != "linux" or jax.default_backend() != "cpu":
        pytest.skip("measured on a Linux CPU")

    def ask(index):
        prompt = list(range(100 * index + 1000, 100 * index + 1040))
        real.lenient.completions.create(
            model="m", prompt=prompt, logprobs=5, top_p=0.9, echo=index < 2
        )

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(ask, range(32)))
    weights, cache = (float(size) * 1e9 for size in re.findall(r"([\d.]+) GB", log))
    status = Path(f"/proc/{real.process.pid}/status").read_text()
    assert cache <= 2e9
    assert 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]) <= weights + cache + 1.5e9
