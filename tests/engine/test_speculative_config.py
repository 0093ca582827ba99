"""`speculative_config`. The spellings are those that vLLM's source accepts."""

import json
import logging
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig, SpeculativeConfig

HEAD = "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"
NGRAM = {"method": "ngram"}


def checked(value):
    return EngineConfig(model="org/served", speculative_config=value).speculative_config


def lookup(low, high):
    return NGRAM | {"prompt_lookup_min": low, "prompt_lookup_max": high}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"model": "[ngram]"}, NGRAM),
        ({"method": "ngram_gpu", "model": None}, NGRAM),
        ({"method": "ngram", "model": "ngram"}, NGRAM),
        (NGRAM | {"prompt_lookup_max": 3}, lookup(3, 3)),
        (NGRAM | {"prompt_lookup_min": 7}, lookup(7, 7)),
        (lookup(2, 5), lookup(2, 5)),
        ({"method": "qwen3_5_mtp"}, {"method": "mtp"}),
        ({"method": "qwen3_next_mtp", "model": "org/base"}, {"method": "mtp", "model": "org/base"}),
        ({"model": HEAD, "revision": "a"}, {"method": "eagle3", "model": HEAD, "revision": "a"}),
        ({"method": "draft_model", "model": HEAD}, {"method": "draft_model", "model": HEAD}),
        (
            {"model": Path("small"), "quantization": "int8", "adaptive": False},
            {"method": "draft_model", "model": "small", "quantization": "int8", "adaptive": False},
        ),
    ],
)
def test_vllms_spellings_are_read_from_a_dict_or_its_json(given, meant):
    given = given | {"num_speculative_tokens": 3}
    expected = SpeculativeConfig(num_speculative_tokens=3, **meant)
    assert checked(given) == checked(json.dumps(given, default=str)) == expected


def test_the_number_of_drafts_has_a_default_for_each_method():
    counts = [checked(each).num_speculative_tokens for each in (NGRAM, {"model": "small"})]
    assert counts == [8, 4]


def test_a_key_with_no_effect_is_logged_once_and_a_config_can_be_copied(caplog):
    extra = {"draft_tensor_parallel_size": 1, "parallel_drafting": False}
    with caplog.at_level(logging.INFO, "tokenloom"):
        config = EngineConfig(model="m", speculative_config=NGRAM | extra)
        copied = pickle.loads(pickle.dumps(replace(config, seed=None)))
    assert {copied} == {config} == {EngineConfig(model="m", speculative_config=NGRAM)}
    assert [text.partition(":")[0] for text in caplog.messages] == [
        f"speculative_config.{key} changes nothing here" for key in extra
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{method: ngram}", "not valid JSON"),
        ("[1]", "a dict or its JSON"),
        (True, "a dict or its JSON"),
        ({}, "needs a model, or a method"),
        ({"mehtod": "ngram"}, "the nearest is 'method'"),
        (NGRAM | {"num_spec_tokens": 2}, "the nearest is 'num_speculative_tokens'"),
        (NGRAM | {"num_speculative_tokens": 0}, "tokens must be an integer from 1 to 32"),
        (NGRAM | {"num_speculative_tokens": 33}, "from 1 to 32"),
        (NGRAM | {"adaptive": "no"}, "true or false"),
        (lookup(0, 2), "prompt_lookup_min must be an integer from 1"),
        (lookup(3, 2), "at most prompt_lookup_max"),
        ({"method": "n-gram"}, "must be one of ngram"),
        ({"method": ["ngram"]}, "must be one of ngram"),
        ({"method": "medusa", "model": "a"}, "medusa is not supported"),
        ({"method": "suffix", "suffix_decoding_max_tree_depth": 8}, "suffix is not supported"),
        ({"model": "yuhuili/EAGLE-LLaMA3-Instruct-8B"}, "eagle is not supported.*give the method"),
        ({"method": "eagle3"}, "model is needed for eagle3"),
        ({"method": "draft_model", "model": ""}, "model is needed for draft_model"),
        ({"model": 3}, "model must be a string"),
        ({"model": "a", "quantization": "int3"}, "quantization must be one of int8"),
        ({"model": "a", "prompt_lookup_max": 3}, "is not for draft_model, but for ngram"),
        (NGRAM | {"model": "a"}, "model is not for ngram"),
        ({"model": "a", "parallel_drafting": True}, "parallel_drafting is not supported"),
        (NGRAM | {"rejection_sample_method": "synthetic"}, "synthetic is not supported"),
    ],
)
def test_a_bad_value_is_refused_by_name(given, message):
    with pytest.raises(StartupError, match=f"^speculative_config.*{message}"):
        checked(given)
