"""How the playground draws a reply, and the panel of a token's alternatives."""

import math

import pytest
from playwright.sync_api import expect

from tests.server.routes.playground.helpers import reload, say, send, shades, texts

FOX = "the quick brown fox jumps over the lazy dog"
TWENTY = {token: -float(token) for token in range(40, 60)}
IS_IN_VIEW = """token => {
    const {x, y, width, height} = token.getClientRects()[0];
    return [1, height - 1].every(dy => document.elementFromPoint(x + width / 2, y + dy) === token);
}"""


def scripted_shades(indices):
    return pytest.approx([100 * math.exp(-index / 10) for index in indices], abs=0.01)


def test_a_stop_string_is_never_shown(page, engine):
    engine.script(f"{FOX} 海の色")
    for stop in "brown fox jumps", "own fo", "の色", "the lazy cat":
        say(page, "go", stop=f'["{stop}"]')
        expected = f"{FOX} 海の色".partition(stop)[0]
        assert page.locator(".reply").last.text_content() == expected
        assert (
            "".join(page.locator(".reply").last.locator(".token").all_text_contents()) == expected
        )
    engine.script(FOX, pause_at=len(engine.tokenizer.encode("the quick brown fox")))
    send(page, "go", stop='["brown fox jumps"]')
    expect(page.locator(".figures").last).to_contain_text("first after")
    assert page.locator(".reply").last.text_content() == "the quick "


def test_drafted_tokens_are_marked_and_counted_only_if_there_are_any(page, engine):
    def marked(test):
        marks = page.locator(".reply").last.locator(".token").evaluate_all(f"a => a.map({test})")
        return [index for index, mark in enumerate(marks) if mark]

    is_underlined = "t => getComputedStyle(t).borderBottomStyle !== 'none'"
    engine.script(FOX)
    say(page, "first")
    assert marked(is_underlined) == []
    assert "drafted" not in page.inner_text("body")

    text = f"{FOX} 海"
    count = len(engine.tokenizer.encode(text)) + 1
    drafted = [1, 2, count - 3, count - 1]  # with a part of a character, and the end token
    engine.script(text, drafted=drafted)
    say(page, "second")
    for _ in "drawn", "restored":
        assert marked(is_underlined) == marked("t => t.ariaDescription === 'drafted'") == drafted
        expect(page.locator("#drafted-legend")).to_be_visible()
        expect(page.locator(".figures").last).to_contain_text(f"4 drafted ({4 / count:.0%})")
        page.locator(".reply").last.locator(".token").first.focus()
        expect(page.locator("#origin")).to_be_empty()
        page.keyboard.press("ArrowRight")
        expect(page.locator("#origin")).to_contain_text("Drafted")
        reload(page)
    page.click("#clear")
    expect(page.locator("#drafted-legend")).to_be_hidden()


def test_reasoning_is_shown_apart_with_its_own_tokens_and_is_not_sent_back(page, engine):
    # Both texts also occur inside the tags.
    parts = "<think>\n", "k", "\n</think>\n\n", "i"
    engine.script("".join(parts))
    lengths = [len(engine.tokenizer.encode(part)) for part in parts]
    assert sum(lengths) == len(engine.token_ids)
    say(page, "first")
    for _ in "drawn", "restored":
        expect(page.locator(".reasoning")).to_be_visible()
        assert (page.text_content(".reasoning"), page.text_content(".reply")) == ("k", "i")
        assert shades(page, ".reasoning .token") == scripted_shades([lengths[0]])
        assert shades(page, ".reply .token") == scripted_shades([sum(lengths) - 1, sum(lengths)])
        reload(page)
    assert say(page, "second").post_data_json["messages"][1] == {
        "role": "assistant",
        "content": "i",
    }


def test_reasoning_that_uses_up_the_limit_stays_and_says_so(page, engine):
    engine.script(f"<think><b>{FOX * 3}</think>yes")
    say(page, "first", "length", max_tokens=20)
    expect(page.locator(".reasoning")).to_contain_text("<b>the quick")
    expect(page.locator(".note")).to_contain_text("token limit")
    assert texts(send(page, "second")) == ["second"]


def test_split_characters_are_whole_and_each_of_their_tokens_can_be_pointed_at(page, engine):
    text = "海 é😀\ufeff色👍🏽🇯🇵"
    engine.script(text)
    count = len(engine.token_ids)
    say(page, "go")
    assert page.text_content(".reply") == text
    assert shades(page) == scripted_shades(range(count + 1))
    marks = page.eval_on_selector_all(
        ".token", "all => all.map(t => getComputedStyle(t, '::before').content)"
    )
    assert marks == ["none"] * count + ['"end"']
    assert page.locator(".split").all_text_contents()[-2:] == ["👍🏽", "🇯🇵"]
    for index, byte in enumerate("海".encode()[:2]):
        page.locator(".token").nth(index).hover()
        expect(page.locator(".drawn code")).to_have_text(f"\\x{byte:x}")
    say(page, "go", "length", max_tokens=5)
    assert page.locator(".reply").last.text_content() == "海 "


def test_a_newline_is_wide_enough_to_point_at(page, engine):
    engine.script("a\n\nb")
    say(page, "go")
    assert page.inner_text(".reply") == "a\n\nb"
    for token in page.locator(".token").all()[1:3]:
        assert token.evaluate("t => t.getClientRects()[0].width") >= 10


def test_a_reply_without_logprobs_is_still_shown(page, engine):
    engine.script(f"<think>Hm.</think>{FOX}", scored=False)
    say(page, "go")
    assert (page.text_content(".reasoning"), page.text_content(".reply")) == ("Hm.", FOX)


def test_only_the_impossible_reads_0_and_only_the_certain_100(page, engine):
    chances = 0.9999, 0.123, 0.00045, 3.1e-9
    logprobs = [*map(math.log, chances), -9999]
    engine.script("a", alternatives=enumerate(logprobs, 40))
    say(page, "go")
    page.locator(".token").first.hover()
    figures = [">99.9%", "12.3%", "0.045%", "3.1e-7%", "0%", "100%"]
    expect(page.locator(".alternative span:last-child")).to_have_text(figures)


def test_the_wait_for_the_first_token_is_shown(page, engine):
    engine.script(FOX, pause_at=0)
    send(page, "go")
    expect(page.get_by_text("Waiting for the first token")).to_be_in_viewport()


def test_the_panel_leaves_its_token_in_view_and_closes_at_every_size(page, engine):
    engine.script(FOX, alternatives=TWENTY)
    for _ in range(5):
        say(page, FOX)
    panel, tokens = page.locator("#alternatives"), page.locator(".reply").last.locator(".token")
    for width, height in (1280, 720), (844, 390), (568, 320), (360, 700):
        page.set_viewport_size({"width": width, "height": height})
        room = page.locator("#turns").bounding_box()["height"]
        assert room > height / 2
        for token, reach, close in (
            (tokens.nth(1), "hover", lambda: page.keyboard.press("Escape")),
            (tokens.nth(2), "tap", lambda: page.tap("#close")),
            (page.locator(".token").first, "tap", lambda: page.tap("#message")),
        ):
            token.evaluate("t => t.scrollIntoView({block: 'nearest'})")
            getattr(token, reach)()
            expect(panel).to_be_in_viewport(ratio=0.99)
            assert token.evaluate(IS_IN_VIEW), (width, reach)
            assert page.locator("#turns").bounding_box()["height"] == room
            close()
            expect(panel).to_be_hidden()
    tokens.first.tap()
    page.tap("#next")
    expect(tokens.nth(1)).to_have_class("token shown")


def test_a_stream_keeps_the_open_token_in_view_and_the_first_escape_only_closes(page, engine):
    engine.script("a\n" * 60, pause_at=3)
    send(page, "go")
    token = page.locator(".token").first
    token.hover()
    page.keyboard.press("Escape")
    expect(page.locator("#alternatives")).to_be_hidden()
    token.tap()
    engine.resume()
    expect(page.locator(".figures")).to_contain_text("finish: stop")
    assert token.evaluate(IS_IN_VIEW)


def test_a_resting_pointer_does_not_override_the_keyboard(page, engine):
    engine.script(f"{FOX}\n" * 30)
    say(page, "go", max_tokens=1000)
    tokens = page.locator(".token")
    tokens.last.focus()
    page.keyboard.press("Home")
    tokens.nth(20).hover()
    for key, is_under in ("End", False), ("Home", True):  # it scrolls away, and back again
        page.keyboard.press(key)
        expect(tokens.nth(20).and_(page.locator(":hover"))).to_have_count(int(is_under))
    expect(tokens.first).to_have_class("token shown")
    tokens.nth(3).hover()
    expect(tokens.nth(3)).to_have_class("token shown")
