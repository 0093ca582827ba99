"""Options as the clients of vLLM, SGLang and llama.cpp spell them."""

import json

import pytest

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
FULL_ROUTES = [CHAT, COMPLETIONS, "/generate"]
SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
GRAMMAR = 'root ::= "a"'
LONG = " ".join(map(str, range(2000)))
each_full_route = pytest.mark.parametrize("route", FULL_ROUTES)


def prompted(route, text):
    is_chat = route not in (COMPLETIONS, "/generate")
    return {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}


@pytest.mark.parametrize("route", [*FULL_ROUTES, MESSAGES, "/v1/responses"])
def test_top_p_may_be_zero(wire, route):
    assert wire.request(route, top_p=0).params.top_p == 0


@pytest.mark.parametrize(
    ("route", "name"),
    [(MESSAGES, "max_tokens")]
    + [
        (route, name)
        for route in FULL_ROUTES
        for name in ("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict")
    ],
)
def test_a_limit_of_minus_one_runs_to_the_end_of_the_context(wire, route, name):
    request = wire.request(route, **{name: -1})
    assert len(request.prompt) + request.max_tokens == wire.engine.max_model_len
    assert wire.request(route, **{name: 7}).max_tokens == 7
    assert name in wire.refusal(route, **{name: -2})


def test_the_nested_form_takes_minus_one_too(wire):
    request = wire.request("/generate", sampling_params={"max_new_tokens": -1.0})
    assert len(request.prompt) + request.max_tokens == wire.engine.max_model_len


def test_messages_with_no_limit_report_the_end_of_the_context(wire):
    reply = wire.post(MESSAGES, reply=LONG, max_tokens=-1)
    assert reply.json()["stop_reason"] == "model_context_window_exceeded"


def integer_fields(schema, schemas, seen=()):
    """Yields a function for each integer in a body's schema, which puts a value in its place."""
    if ref := schema.get("$ref"):
        if ref not in seen:
            yield from integer_fields(schemas[ref.rpartition("/")[2]], schemas, (*seen, ref))
        return
    if schema.get("type") == "integer":
        yield lambda value: value
    for form in schema.get("anyOf", ()):
        yield from integer_fields(form, schemas, seen)
    for put in integer_fields(schema["items"], schemas, seen) if "items" in schema else ():
        yield lambda value, put=put: [put(value)]
    for name, inner in schema.get("properties", {}).items():
        for put in (
            integer_fields(inner, schemas, seen) if name not in ("messages", "input") else ()
        ):
            yield lambda value, put=put, name=name: {name: put(value)}


@pytest.mark.parametrize(
    "route", [*FULL_ROUTES, MESSAGES, "/v1/responses", "/tokenize", "/detokenize"]
)
def test_every_integer_may_be_a_whole_float_and_nothing_else(wire, route):
    document = wire.site.http.get("/openapi.json").json()
    body = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]

    def outcome(fields):
        reply = wire.post(route, **({"prompt": None} if "input_ids" in fields else {}) | fields)
        asked = [repr((r.prompt, r.max_tokens, r.params)) for r in wire.engine.submitted]
        return reply.status_code, reply.is_error and reply.json()["error"], asked

    places = list(integer_fields(body, document["components"]["schemas"]))
    assert places
    for put in places:
        assert outcome(put(2.0)) == outcome(put(2)), put(2)
        for wrong in 2.5, True, float("inf"), float("nan"):
            status, error, _ = outcome(put(wrong))
            assert (status, next(iter(put(2))) in error["message"]) == (400, True), put(wrong)


def test_whole_floats_in_maps_and_seeds_beyond_a_floats_precision(wire):
    loops = {"max_pattern_size": 2.0, "min_count": 3.0}
    params = wire.request(CHAT, repetition_detection=loops, seed=2**63 - 1).params
    assert (repr(params.repetition_detection["min_count"]), params.seed) == ("3", 2**63 - 1)
    assert "seed" in wire.refusal(CHAT, seed="2")


@each_full_route
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"n_predict": -1, "max_tokens": 5}, {"max_tokens": 5}),
        ({"n_predict": 5, "max_tokens": -1}, {"max_tokens": 5}),
        ({"n_predict": 5, "max_new_tokens": 5, "max_tokens": 5}, {"max_tokens": 5}),
        ({"max_completion_tokens": 5, "max_tokens": 9}, {"max_tokens": 5}),
        ({"min_new_tokens": 2, "sampling_seed": 3}, {"min_tokens": 2, "seed": 3}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"grammar": GRAMMAR}, {"guided_grammar": GRAMMAR}),
        ({"ebnf": GRAMMAR}, {"guided_grammar": GRAMMAR}),
        ({"regex": "a+"}, {"guided_regex": "a+"}),
        ({"grammar": "", "truncation_side": "left"}, {}),
    ],
    ids=str,
)
def test_a_peers_name_sets_our_option(wire, route, theirs, ours):
    assert wire.request(route, **theirs).params == wire.request(route, **ours).params


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_object"}, "guided_json": SCHEMA},
        {"response_format": {"type": "json_object"}, "structured_outputs": {"json": SCHEMA}},
        {"json_schema": SCHEMA},
        {"json_schema": json.dumps(SCHEMA)},
    ],
)
@each_full_route
def test_a_schema_is_enforced_wherever_a_peer_puts_it(wire, route, fields):
    assert json.loads(wire.request(route, **fields).params.structured_outputs["json"]) == SCHEMA


@pytest.mark.parametrize(
    "fields",
    [
        {"n_predict": 5, "max_tokens": 6},
        {"repeat_penalty": 0},
        {"logit_bias": [[5]]},
        {"logit_bias": [["word", 1]]},
        {"regex": "a", "json_schema": SCHEMA},
        {"response_format": {"type": "json_object"}, "regex": "a"},
        {
            "response_format": {
                "type": "json_object",
                "schema": {},
                "json_schema": {"schema": SCHEMA},
            }
        },
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": -2},
        {"truncation_side": "right"},
    ],
    ids=str,
)
def test_an_error_names_the_field_that_was_sent(wire, fields):
    assert next(iter(fields)) in wire.refusal(CHAT, **fields)


@pytest.mark.parametrize("route", [*FULL_ROUTES, MESSAGES])
def test_truncation_keeps_the_last_tokens(wire, route):
    fields = prompted(route, LONG[:500])
    whole = wire.request(route, **fields).prompt
    assert wire.request(route, **fields, truncate_prompt_tokens=9).prompt == whole[-9:]
    assert wire.request(route, **fields, truncate_prompt_tokens=2000).prompt == whole
    ending = wire.request(route, **prompted(route, LONG[-99:])).prompt[-3:]
    fitted = wire.request(route, **prompted(route, LONG), truncate_prompt_tokens=-1, max_tokens=8)
    assert (fitted.max_tokens, fitted.prompt[-3:]) == (8, ending)
    if route != MESSAGES:  # its max_tokens is only a ceiling, so it keeps a share of the context
        assert len(fitted.prompt) == wire.engine.max_model_len - 8


def test_counting_routes_truncate_too(wire):
    whole = wire.post("/tokenize").json()["tokens"]
    assert wire.post("/tokenize", truncate_prompt_tokens=3).json()["tokens"] == whole[-3:]
    counted = wire.post(f"{MESSAGES}/count_tokens", truncate_prompt_tokens=3)
    assert counted.json() == {"input_tokens": 3}


@pytest.mark.parametrize("as_ids", [False, True])
def test_an_echo_is_of_the_tokens_that_were_kept(wire, as_ids):
    ids = wire.engine.tokenizer.encode(LONG[:99])
    prompt = ids if as_ids else LONG[:99]
    reply = wire.post(COMPLETIONS, prompt=prompt, echo=True, truncate_prompt_tokens=5)
    assert reply.json()["choices"][0]["text"] == wire.engine.tokenizer.decode(ids[-5:]) + "ok"


def test_hints_and_hosted_features_are_named(wire):
    hints = {"verbosity": "low", "web_search_options": {}, "cache_prompt": True}
    assert wire.ignored(CHAT, **hints) == set(hints)
