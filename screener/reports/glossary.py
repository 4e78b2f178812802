"""Explains rules, metrics and params from their own definitions, so that it cannot go stale."""

import re
from collections.abc import Iterator

from screener.core.choices import Format
from screener.core.errors import UsageError
from screener.core.text import did_you_mean
from screener.judge.rules.policy import Policy
from screener.judge.rules.rule import Rule
from screener.measure.metrics import catalog, derived
from screener.measure.metrics.definition import Metric
from screener.reports.tables import Column, Row, print_note, print_rows


def print_metrics(output: Format) -> None:
    rows = [_metric(metric) for metric in catalog.expand()]
    print_rows(rows, [Column(key) for key in ("metric", "depth", "better", "meaning")], output)


def terms(policy: Policy) -> list[str]:
    rules, metrics = (r.name for r in policy.rules), (m.name for m in catalog.expand())
    return sorted({*rules, *metrics, *derived.METRICS, *policy.params, *policy.definitions})


def print_term(name: str, policy: Policy, output: Format) -> None:
    by_title = {catalog.title(metric.name): metric.name for metric in catalog.expand()}
    # Tables name a metric by its title.
    entries = list(_definitions(name, policy)) or list(_definitions(by_title.get(name, ""), policy))
    if not entries:
        hint = did_you_mean(name, terms(policy)) or " `screener policy check` lists the rules."
        raise UsageError(f"There is no rule, metric or param {name!r}.{hint}")
    if output is not Format.TABLE:
        keys = dict.fromkeys(key for entry in entries for key in entry)
        rows = [{key: entry.get(key) for key in keys} for entry in entries]
        print_rows(rows, [Column(key) for key in keys], output)
        return
    for index, entry in enumerate(entries):
        if index:
            print()
        for key, value in entry.items():
            if value not in (None, ""):
                print_note(f"{key}: {value}", output)


def _definitions(name: str, policy: Policy) -> Iterator[Row]:
    """A name may be both a rule's and a metric's."""
    yield from (_rule(rule, policy) for rule in policy.rules if rule.name == name)
    users = [rule.name for rule in policy.rules if name in _read_by(rule)]
    if metric := catalog.lookup(name):
        yield {**_metric(metric), "read_by": ", ".join(users)}
    elif name in derived.METRICS:
        yield {
            "metric": name,
            "meaning": derived.METRICS[name].meaning,
            "read_by": ", ".join(users),
        }
    if name in policy.definitions:
        yield {"condition": name, "when": _one_line(policy.definitions[name])}
    if name in policy.params:
        yield {
            "param": name,
            "value": policy.params[name],
            "meaning": policy.meanings.get(name),
            "read_by": ", ".join(users),
        }


def _read_by(rule: Rule) -> list[str]:
    return list(dict.fromkeys(field for _, field in rule.names))


def _rule(rule: Rule, policy: Policy) -> Row:
    names = _read_by(rule)
    metrics = {name: catalog.lookup(name) or derived.METRICS.get(name) for name in names}
    return {
        "rule": rule.name,
        "severity": rule.severity.value,
        "says": re.sub(r"\{\w+\.(\w+).*?\}", r"<\1>", rule.message),
        "causes": without_values(rule.causes, ""),
        "advice": rule.advice,
        "when": _one_line(rule.when),
        "where": "; ".join(f"{k} is {_one_line(v)}" for k, v in rule.condition.uses.items()),
        **{key: ", ".join(getattr(rule, key)) for key in ("unless", "softened_by", "explained_by")},
        "params": ", ".join(f"{n} = {policy.params[n]:g}" for n in names if n in policy.params),
        "metrics": "; ".join(f"{name} ({each.meaning})" for name, each in metrics.items() if each),
    }


def without_values(text: str, gap: str = "…") -> str:
    return re.sub(r"\{.*?\}", gap, text).strip()


def _one_line(condition: str) -> str:
    return " ".join(condition.split())


def _metric(metric: Metric) -> Row:
    return {
        "metric": metric.name,
        "meaning": metric.meaning,
        "depth": metric.depth.value,
        "better": metric.better,
    }
