"""The playground against a real engine: its options, and the probabilities that it shows."""

import json
import math
import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.engine.helpers import wait_until
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tests.server.routes.playground import helpers
from tests.server.routes.playground.helpers import KEY, send, shades
from tokenloom.sampling.params import OPTIONS
from tokenloom.server.protocol.sampling_fields import SamplingFields


@pytest.fixture(scope="module")
def site(piece_model, tmp_path_factory):
    flags = *SMALL_FLAGS, "--override-generation-config", '{"top_k": 7}', "--api-key", KEY
    with hosting(piece_model, tmp_path_factory.mktemp("site"), *flags) as running:
        yield running


def say(page, text, ending="", **options):
    return helpers.say(page, text, ending, **{"max_tokens": 12, "seed": 3} | options)


def test_every_option_has_a_control_filled_in_from_the_defaults(page):
    names = {control.get_attribute("name") for control in page.locator("#settings [name]").all()}
    options = SamplingFields.model_fields.keys() & OPTIONS.keys()  # the rest are other spellings
    assert options - names == {"n", "cache_salt", "priority"}
    expect(page.locator("[name=top_k]")).to_have_value("7")


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_shades_and_bars_are_the_logprobs_that_the_copied_curl_gets(page, mode):
    page.select_option("[name=logprobs_mode]", mode)
    say(page, "it's $HOME `id`", min_tokens=12)
    figures = r"12 tokens · first after \d+ ms · [\d.]+ tokens a second · finish: length"
    expect(page.locator(".figures")).to_have_text(re.compile(figures))
    page.click("#copy")
    expect(page.locator("#copied")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    environment = os.environ | {"TOKENLOOM_API_KEY": KEY, "no_proxy": "*"}
    stream = subprocess.run(command, shell=True, capture_output=True, env=environment).stdout
    chunks = [json.loads(line)["choices"][0] for line in re.findall(rb"data: (\{.*)", stream)]
    entries = [entry for chunk in chunks[1:] for entry in chunk["logprobs"]["content"]]

    assert shades(page) == pytest.approx([100 * math.exp(e["logprob"]) for e in entries], abs=0.01)
    page.locator(".token").nth(4).hover()
    expect(page.locator("#alternatives h2")).to_contain_text(mode.partition("_")[0].title())
    bars = page.eval_on_selector_all(".bar", "all => all.map(b => parseFloat(b.style.width))")
    expected = [100 * math.exp(other["logprob"]) for other in entries[4]["top_logprobs"]]
    assert bars[:5] == pytest.approx(expected, abs=0.01)


def test_markup_from_the_user_or_the_model_stays_text(page):
    markup = "<img src=x onerror=alert(1)><b>é"
    page.select_option("#constraint-kind", "regex")
    page.fill("#constraint", re.sub(r"[()]", r"\\\g<0>", markup))
    say(page, markup, "stop", max_tokens=60)
    assert page.text_content(".user") == page.text_content(".reply") == markup
    assert page.locator("img, b").count() == 0


def test_a_schema_is_obeyed_and_a_refusal_keeps_the_message(page):
    page.fill("#constraint", '{"type": "boolean"}')
    say(page, "well?", "stop", max_tokens=40)
    assert json.loads(page.text_content(".reply")) in (True, False)
    send(page, "again", logit_bias='{"5": 1000}')
    expect(page.locator("#error")).to_contain_text("logit_bias must be")
    expect(page.locator("#message")).to_have_value("again")


def test_an_empty_reply_is_not_sent_back(page, piece_reference):
    say(page, "first", "stop", logit_bias=json.dumps({piece_reference.tokenizer.eos_token_id: 100}))
    expect(page.locator(".left-out")).to_have_text("first")
    assert send(page, "second").post_data_json["messages"] == [
        {"role": "user", "content": "second"}
    ]


def test_a_pasted_schema_is_enforced_as_typed_in_any_of_openais_wrappers(page):
    number = "9007199254740993"  # JavaScript's nearest number ends in 2
    schema = f'{{"const": {number}}}'
    named = f'{{"name": "n", "strict": true, "schema": {schema}}}'
    whole = f'{{"type": "json_schema", "json_schema": {named}}}'
    flat = f'{{"type": "json_schema", "name": "n", "schema": {schema}}}'
    for pasted in schema, named, whole, flat, f'{{"json_schema": {named}}}':
        page.fill("#constraint", pasted)
        say(page, "n?", "stop", max_tokens=40)
        assert page.text_content(".reply").strip() == number, pasted
        page.click("#clear")
    page.fill("#constraint", f'\n{{"response_format": {whole}}}\n')
    say(page, "n?", "stop", max_tokens=40)
    assert page.text_content(".reply").strip() == number


def test_the_stop_button_stops_the_server_too(page, site):
    aborted = site.metric("vllm:request_success_total", finished_reason="abort")
    page.check("[name=ignore_eos]")
    # Clicked from inside the page, since a tiny model may finish before the driver can.
    page.evaluate("""new MutationObserver(() => document.querySelector('.token') &&
        document.querySelector('#stop').click())
        .observe(turns, {childList: true, subtree: true})""")
    say(page, "go on", "stopped", max_tokens=490)
    wait_until(lambda: site.metric("vllm:request_success_total", finished_reason="abort") > aborted)
    expect(page.locator("#send")).to_be_enabled()


def test_the_keyboard_reaches_every_token(page):
    say(page, "hello", min_tokens=12)
    for key in "Shift+Tab", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    expect(page.locator(".token").nth(2)).to_be_focused()
    expect(page.locator(".alternative.drawn")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.locator("#message")).to_be_focused()


def test_it_fits_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "x" * 100, min_tokens=12)
    page.locator(".token").first.focus()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    reds = []
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        reds.append(int(re.search(r"\d+", colour)[0]))
    assert reds[0] > 200 > 50 > reds[1]
