"""Chromium, for tests that import these fixtures."""

import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
PHONE, DESK = {"width": 390, "height": 844}, {"width": 1200, "height": 800}


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture(scope="module")
def _tab(browser):
    return browser.new_page(viewport=PHONE)


@pytest.fixture
def visit(_tab, tmp_path):
    """Opens HTML from a file at a phone's width.

    It must fit, pass axe's accessibility rules, raise nothing and fetch nothing.
    """
    errors = []
    listeners = {
        "console": lambda message: errors.append(message.text),
        "pageerror": lambda error: errors.append(error),
        "request": lambda sent: sent.is_navigation_request() or errors.append(sent.url),
    }
    for event, listener in listeners.items():
        _tab.on(event, listener)

    def show(html):
        (path := tmp_path / "visited.html").write_text(html, encoding="utf-8")
        _tab.set_viewport_size(PHONE)
        _tab.goto(path.as_uri())
        assert fits(_tab)
        assert barriers(_tab) == []
        return _tab

    yield show
    for event, listener in listeners.items():
        _tab.remove_listener(event, listener)
    assert errors == []


def fits(page):
    """Whether it needs no sideways scrolling, even with all that folds opened."""
    return page.evaluate("""() => {
        const closed = [...document.querySelectorAll("details:not([open])")];
        closed.forEach((each) => (each.open = true));
        const frames = [document.documentElement, ...document.querySelectorAll(".scroll")];
        const fits = frames.every((frame) => frame.scrollWidth <= frame.clientWidth + 1);
        closed.forEach((each) => (each.open = false));
        return fits;
    }""")


def barriers(page):
    """What axe-core finds against WCAG 2.2 AA and its own best practices."""
    from axe_playwright_python.sync_playwright import Axe

    found = Axe().run(page, options={"resultTypes": ["violations"], "preload": False})
    return [(each["id"], each["nodes"][0]["html"]) for each in found.response["violations"]]
