"""Writes docs/reference/ from the code. Run it with `make docs`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from typer.main import get_command

from screener.cli.app import build_app
from screener.core.text import listed
from screener.judge.judgement import Finding
from screener.judge.rules.policy import load_policy
from screener.judge.rules.rule import Rule
from screener.measure import metrics
from screener.measure.metrics import catalog, derived
from screener.measure.metrics.definition import Metric
from screener.reports.glossary import without_values

FOLDER = Path(__file__).parent / "reference"

_NOTICE = "<!-- `make docs` writes this page from the code. -->"
_TYPE = re.compile(r" <[^|]*>$")
_EVERYWHERE = ("`--format <", "`--db ")
_SHARING = ("check", "diff", "gate", "rank")
_PACKS = {
    "integrity": "These find a checkpoint that was saved wrong. They need no other checkpoint.",
    "alone": "These judge a model by its forward pass, with nothing to compare it with.",
    "causes": "These name the damage in a model that loads, and is wrong all the same.",
    "chat": "These judge any model that has a chat template.",
    "default": "These find training that has gone wrong, or has stopped too soon.",
    "geometry": "This pack is optional. It also makes warnings of the last three notices above.",
}
_TOPICS = {
    "The embeddings and the weights": metrics.geometric,
    "The forward pass": metrics.forward,
    "Abilities": metrics.abilities,
    "Chat": metrics.chat,
    "Your own task": metrics.task,
    "Less and more of an update": metrics.line,
    "Layers": metrics.layers,
    "The trainer's log": metrics.trainer,
    "Faults in the files": metrics.integrity,
}


def pages() -> dict[Path, str]:
    parts = {"commands": _commands(), "rules": _rules(), "metrics": _metrics()}
    return {
        FOLDER / f"{name}.md": "\n\n".join([_NOTICE, *each]) + "\n" for name, each in parts.items()
    }


def _commands() -> Iterator[str]:
    commands = dict(_leaves(get_command(build_app()), ""))
    first, *others = (_options(commands[name]) for name in _SHARING)
    shared = [row for row in first if all(row in rows for rows in others)]
    yield "# Commands and options"
    yield (
        "`screener --version` prints the release. `screener --install-completion` sets up Tab in "
        "your shell, and `--show-completion` prints the script that does so. "
        "[Output and exit codes](../output.md) has what programs need."
    )
    yield "## Shared options"
    yield _table(["Option", "Meaning"], shared)
    for name, command in commands.items():
        rows = _options(command)
        is_sharing = all(row in rows for row in shared)
        yield f"## screener {name}"
        yield " ".join(command.help.split())
        if is_sharing:
            yield "It also takes [the shared options](#shared-options)."
        common = [row for row in rows if row in shared and row[0].startswith(_EVERYWHERE)]
        if common and not is_sharing:
            yield f"It also takes {listed([f'{spelt.split()[0]}`' for spelt, _ in common])}."
        if own := [row for row in rows if row not in (shared if is_sharing else common)]:
            yield _table(["Option", "Meaning"], own)


def _leaves(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if inner := getattr(command, "commands", None):
        for word in sorted(inner):
            yield from _leaves(inner[word], f"{name} {word}".strip())
    else:
        yield name, command


def _options(command: Any) -> list[tuple[str, str]]:
    """Each argument and option, in the words of ``--help``."""
    records = (each.get_help_record(typer.Context(command)) for each in command.params)
    return [(f"`{_TYPE.sub('', spelt)}`", words) for spelt, words in filter(None, records)]


def _rules() -> Iterator[str]:
    yield "# Rules"
    yield (
        "Each pack builds on the one before. `screener explain RULE` also gives a rule's condition "
        "and its advice, and [Policies](../policies.md) says how to change one."
    )
    seen: set[str] = set()
    for pack, purpose in _PACKS.items():
        new = [rule for rule in load_policy([pack]).rules if rule.name not in seen]
        seen.update(rule.name for rule in new)
        yield from (f"## {pack}", purpose)
        yield _table(["Rule", "Severity", "It says", "Likely causes"], map(_rule, new))
    policy = load_policy(["default", "geometry"])
    yield "## Params"
    yield "These are the rules' thresholds. [The packs](../../policies) say where each came from."
    rows = []
    for name, value in sorted(policy.params.items()):
        users = (rule for rule in policy.rules if ("params", name) in rule.names)
        used_by = ", ".join(f"`{rule.name}`" for rule in users)
        rows.append((f"`{name}`", f"{value:g}", policy.meanings[name], used_by))
    yield _table(["Param", "Default", "Meaning", "Used by"], rows)


def _rule(rule: Rule) -> list[str]:
    headline = Finding(rule.name, rule.severity, without_values(rule.message)).headline
    return [f"`{rule.name}`", rule.severity, headline, without_values(rule.causes, "")]


def _metrics() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "The depth is the shallowest that gives the metric. A domain is `prose`, `math`, `code`, "
        "`chat` or one of yours. [How things are measured](../measuring.md) has the methods."
    )
    assert sum(len(module.METRICS) for module in _TOPICS.values()) == len(catalog.METRICS)
    for topic, module in _TOPICS.items():
        yield f"## {topic}"
        yield _table(["Metric", "Depth", "Meaning"], map(_metric, module.METRICS))
    yield "## Comparisons with the base and the run"
    yield "These are worked out when a checkpoint is judged, and are meant for rules."
    rows = (Metric(name, each.depth, each.meaning) for name, each in derived.METRICS.items())
    yield _table(["Metric", "Depth", "Meaning"], map(_metric, rows))


def _metric(metric: Metric) -> list[str]:
    words = metric.explanation.replace("{domain}", "the domain").replace("the the ", "the ")
    return [
        f"`{metric.name.format(domain='<domain>')}`",
        metric.depth,
        words[0].upper() + words[1:],
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
