"""The manual names everything that users can rely on, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

import screener
from screener.cli.app import build_app
from screener.daemon.config import Config
from screener.judge.rules.policy import load_policy
from screener.measure.metrics import catalog, integrity

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def commands_and_flags(command):
    yield from (p.opts[0] for p in command.params if p.opts[0].startswith("--"))
    for name, inner in getattr(command, "commands", {}).items():
        yield name
        yield from commands_and_flags(inner)


def config_keys():
    schema = Config.model_json_schema()
    return [
        key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())
    ]


NAMES = {
    "commands": lambda: commands_and_flags(get_command(build_app())),
    "config": config_keys,
    # The manual names faults by their rules, and `screener explain` gives the counts behind them.
    "metrics": lambda: (
        m.name.format(domain="<domain>") for m in catalog.METRICS if m not in integrity.METRICS
    ),
    "rules": lambda: (rule.name for rule in load_policy(["default", "geometry"]).rules),
    "api": lambda: screener.__all__,
}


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
