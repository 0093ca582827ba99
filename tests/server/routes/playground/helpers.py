"""A scripted engine that the page's tests can pause, and a user's usual steps."""

from playwright.sync_api import expect

from tests.server.scripted import ScriptedEngine, packed
from tokenloom.engine.messages import Ending, EngineOutput
from tokenloom.engine.tokenizer.detokenizer import IncrementalDetokenizer

KEY = "open-sesame"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{{ eos_token }}{% endfor %}assistant: "
)
END_TOKEN = 0


class PacedEngine(ScriptedEngine):
    """It applies stop strings, splits characters as the tokenizer does, and writes an end token.

    Token i has the logprob -i / 10, and `alternatives`. Outputs past `pause_at` wait for `resume`.
    """

    def script(self, text, pause_at=None, alternatives=(), scored=True, drafted=()):
        super().script(text)
        self._drafted = drafted  # the indices of such tokens
        self._pause_at, self._alternatives, self._scored = pause_at, dict(alternatives), scored

    def submit(self, requests, sink):
        outputs = []
        super().submit(requests, outputs.extend)
        count = len(outputs) if self._pause_at is None else self._pause_at
        self.resume = lambda: sink(outputs[count:])
        if count:
            sink(outputs[:count])

    def _reply(self, request, choice):
        text, outputs = IncrementalDetokenizer(tuple(request.params.stop)), []
        for index, token in enumerate([*self.token_ids, END_TOKEN][: request.max_tokens]):
            piece = b"" if token == END_TOKEN else self.tokenizer.piece(token)
            logprob = packed(-index / 10, self._alternatives) if self._scored else b""
            offset, (new, stop) = text.length, text.add(piece)
            fields = token, new, piece, offset, logprob, index in self._drafted
            outputs.append(EngineOutput(request.id, choice, *fields))
            if stopped := stop or token == END_TOKEN:
                break
        last, ending = outputs.pop(), Ending("stop" if stopped else "length")
        return [*outputs, last._replace(text=last.text + text.flush(), ending=ending)]


def send(page, text, **options):
    """Returns the request that the page makes."""
    for name, value in options.items():
        page.fill(f"[name={name}]", str(value))
    page.fill("#message", text)
    with page.expect_request("**/chat/completions") as sent:
        page.press("#message", "Enter")
    return sent.value


def say(page, text, ending="stop", **options):
    """Sends, and waits for the reply's end."""
    request = send(page, text, **options)
    expect(page.locator(".figures").last).to_contain_text(f"finish: {ending}")
    expect(page.locator("#send")).to_be_enabled()
    return request


def texts(request):
    return [message["content"] for message in request.post_data_json["messages"]]


def shades(page, selector=".token"):
    return page.eval_on_selector_all(
        selector, "all => all.map(t => parseFloat(t.style.getPropertyValue('--percent')))"
    )


def reload(page):
    page.reload()
    expect(page.locator("#model")).to_have_text("m")
