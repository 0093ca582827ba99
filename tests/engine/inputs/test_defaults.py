import itertools
import json
import shutil

import pytest

from tests.conftest import SMALL
from tests.engine.helpers import greedy
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.inputs.generation_config import read_defaults
from tokenloom.sampling import InvalidRequestError, SamplingParams
from tokenloom.sampling.params import resolve


def loops(size):
    return {"max_pattern_size": size, "min_pattern_size": 0, "min_count": 3 * bool(size)}


# From the request, the override, the file and built in. The request's are all zero where that is
# allowed, since zero is a value.
TABLE = {
    "temperature": (0, 0.2, 0.3, 1),
    "top_k": (-1, 2, 3, 0),
    "top_p": (0.1, 0.2, 0.3, 1),
    "min_p": (0, 0.2, 0.3, 0),
    "repetition_penalty": (1, 1.2, 1.3, 1),
    "frequency_penalty": (0, 0.2, 0.3, 0),
    "presence_penalty": (0, 0.2, 0.3, 0),
    "repetition_detection": (loops(0), loops(2), loops(3), {}),
}


def defaults_for(folder, content=None, **settings):
    if content is not None:
        raw = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / "generation_config.json").write_bytes(raw)
    return read_defaults(EngineConfig.from_settings(folder, settings), folder)


@pytest.mark.parametrize("key", TABLE)
def test_the_request_wins_then_the_override_then_the_file(tmp_path, key):
    for present in itertools.product([True, False], repeat=3):
        request, override, file = (
            {key: v if on else None} for v, on in zip(TABLE[key], present, strict=False)
        )
        defaults = defaults_for(tmp_path, file, override_generation_config=json.dumps(override))
        resolved = resolve(SamplingParams(**request), defaults.params)
        assert getattr(resolved, key) == TABLE[key][[*present, True].index(True)]
        rank = [*present[1:], True].index(True)
        source = ("override", "file", "built-in")[rank]
        assert defaults.describe()[key] == {"value": TABLE[key][1 + rank], "source": source}


def test_each_mode_reads_what_it_should(tmp_path):
    def chosen(mode):
        params = defaults_for(tmp_path, {"temperature": 0.3}, generation_config=mode).params
        return params.temperature, params.top_k

    assert defaults_for(tmp_path).params == SamplingParams()
    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text('{"top_k": 7}')
    assert chosen("auto") == (0.3, None)
    assert chosen("none") == chosen("vllm") == chosen("tokenloom") == (None, None)
    assert chosen("lmdeploy") == (0.8, 50)
    assert chosen(other) == chosen(str(other / "generation_config.json")) == (None, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_a_bom_and_crlf_reads_as_a_clean_one(tmp_path, encoding):
    content = '{\r\n  "top_p": 0.5\r\n}\r\n'.encode(encoding)
    assert defaults_for(tmp_path, content).params == SamplingParams(top_p=0.5)


@pytest.mark.parametrize(
    ("content", "settings", "words"),
    [
        ({"top_p": 7}, {}, ["generation_config.json", "top_p", "0 to 1"]),
        ({"temperature": "0.5"}, {}, ["generation_config.json", "temperature", "number"]),
        ({"repetition_detection": {"max_pattern_size": 2}}, {}, ["config.json", "min_count"]),
        (b'{"top_p": 0.5,}', {}, ["generation_config.json", "line 1"]),
        (b"[]", {}, ["generation_config.json", "object"]),
        ({}, {"generation_config": "missing.json"}, ["missing.json", "No such file"]),
        ({}, {"override_generation_config": "{"}, ["--override-generation-config", "JSON"]),
        ({}, {"override_generation_config": {"topk": 1}}, ["'topk'", "'top_k'"]),
        ({}, {"override_generation_config": {"min_p": 2}}, ["--override", "min_p"]),
        ({}, {"override_generation_config": {"max_new_tokens": 0}}, ["max_new_tokens"]),
    ],
    ids=str,
)
def test_a_bad_default_stops_start_up_with_its_place_key_and_cause(
    tmp_path, content, settings, words
):
    with pytest.raises(StartupError) as error:
        defaults_for(tmp_path, content, **settings)
    assert [word for word in words if word in str(error.value)] == words


def test_an_engine_applies_its_defaults_its_cap_and_every_files_end_tokens(
    piece_model, piece_llm, tmp_path
):
    folder, named = shutil.copytree(piece_model, tmp_path / "model"), tmp_path / "mine.json"
    named.write_text('{"top_k": 3, "max_new_tokens": 2, "do_sample": false, "eos_token_id": 300}')
    override = {"temperature": 2, "max_new_tokens": 20}
    with LLM(folder, generation_config=named, override_generation_config=override, **SMALL) as llm:

        def tokens(engine=llm, **options):
            return engine.generate(["a"], SamplingParams(seed=1, **options))[0].choices[0].token_ids

        expected = tokens(piece_llm, top_k=3, temperature=2, max_tokens=20, ignore_eos=True)
        assert tokens(ignore_eos=True) == tokens(ignore_eos=True, max_tokens=10**6) == expected
        assert tokens(ignore_eos=True, temperature=0) != expected
        assert [tokens(logit_bias={end: 100}) for end in (2, 3, 4, 300)] == [[2], [3], [4], [300]]
        with pytest.raises(InvalidRequestError, match="cap of 20"):
            tokens(min_tokens=21)


def test_repetition_detection_ends_a_loop_and_changes_no_token(llm):
    def run(max_tokens=40, **options):
        params = greedy(max_tokens, allowed_token_ids=[66, 67], bad_words=["aa", "bb"], **options)
        return llm.generate(["a"], params)[0].choices[0]

    whole, before = run(), llm._client.stats().finished["repetition"]
    cut = run(repetition_detection=loops(2))
    assert (cut.finish_reason, cut.stop_reason) == ("repetition", "repetition_detected")
    assert (cut.token_ids, cut.text) == (whole.token_ids[:6], whole.text[:6])
    assert llm._client.stats().finished["repetition"] == before + 1
    assert run(repetition_detection=loops(1)).token_ids == whole.token_ids
    assert len(run(repetition_detection=loops(2), min_tokens=11).token_ids) == 11
    assert run(6, repetition_detection=loops(2)).finish_reason == "length"
    assert run(repetition_detection=loops(2), stop=whole.text[:6]).finish_reason == "stop"
