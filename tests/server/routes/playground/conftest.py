"""The playground in a real Chromium: the one on PATH, or the one that CHROMIUM names."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.routes.playground.helpers import KEY, TEMPLATE, PacedEngine

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    if not (chromium := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        no_lookups = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[no_lookups])


@pytest.fixture(scope="module")
def engine(byte_model):
    return PacedEngine(byte_model, TEMPLATE)


@pytest.fixture(scope="module")
def site(engine, tmp_path_factory):
    # Importing this starts JAX, which must wait until tests/conftest.py has configured it.
    from tests.server.hosted import hosting

    folder = tmp_path_factory.mktemp("site")
    with hosting("m", folder, "--api-key", KEY, scripted=engine) as running:
        yield running


@pytest.fixture
def page(browser, site):
    clipboard = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=clipboard, has_touch=True) as context:
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(site.url)
        expect(page.locator("#error")).to_contain_text("API key is missing")
        page.fill("#key", KEY)
        page.press("#key", "Tab")
        expect(page.locator("#model")).to_have_text("m")
        yield page
        assert not errors
        assert all(url.startswith(site.url) for url in urls)
