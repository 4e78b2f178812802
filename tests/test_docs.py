"""The manual names everything that users can rely on, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import screener
from docs import generate
from screener.daemon.config import Config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES if "CHANGE" not in page.name)


def config_keys():
    schema = Config.model_json_schema()
    return [
        key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())
    ]


NAMES = {"config": config_keys, "api": lambda: screener.__all__}


def test_the_reference_is_fresh():
    for path, text in generate.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make docs`."


def test_no_option_goes_without_a_meaning():
    assert not re.findall(r"(?m)^.*` \|  \|$", generate.pages()[generate.FOLDER / "commands.md"])


@pytest.mark.parametrize("kind", NAMES)
def test_every_name_is_documented(kind):
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL))
    assert {name for name in NAMES[kind]() if not re.search(rf"(?<!\w){name}(?!\w)", code)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
