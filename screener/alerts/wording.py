"""Puts an event into words. Every destination shows the same ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from screener.core.text import name_some, printable, redact
from screener.core.verdicts import Severity
from screener.db.incidents import Report
from screener.db.outbox import Event, Snapshot
from screener.judge.judgement import Comparison, Finding

# More than this is not read on a phone, and would near Slack's limit on a message's size.
_MOST_FINDINGS = 4
_MOST_DIGEST_ENTRIES = 15


@dataclass(frozen=True)
class Section:
    label: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Message:
    """Plain text with no control characters and no secrets."""

    title: str
    sections: tuple[Section, ...]
    footer: str

    @property
    def lines(self) -> list[str]:
        lines = [self.title]
        for section in self.sections:
            first, *rest = section.lines
            lines += [f"{section.label}: {first}", *rest]
        return [*lines, self.footer]


def compose(event: Event) -> Message:
    footer = f"screener, {event.created_at:%Y-%m-%d %H:%M} UTC"
    if event.type == "test":
        title, sections = "Test message", [_section("Result", "Alerts will arrive here.")]
    elif event.type == "digest":
        title, sections = _digest_title(event), list(_digest(event.incidents))
    else:
        (incident,) = event.incidents
        title, sections = _title(event, incident), list(_body(event, incident))
        footer = f"Incident {incident.id}, {footer}" if incident.id else footer
    return Message(_clean(title), tuple(sections), footer)


def _title(event: Event, incident: Snapshot) -> str:
    subject, severity = incident.subject, incident.severity
    if incident.kind == "operational":
        return f"{'Resolved' if event.type == 'resolved' else 'Needs attention'}: {subject}"
    what = f"{_rules(incident)} in {subject}"
    match event.type:
        case "resolved":
            return f"Recovered: {subject}"
        case "withdrawn":
            return f"Withdrawn: {what}"
        case "escalated":
            return f"Escalated ({severity}): {what}"
        case "reopened":
            return f"Reopened ({severity}): {what}"
        case _:
            return f"{severity.capitalize()}{'' if incident.is_open else ', now over'}: {what}"


def _body(event: Event, incident: Snapshot) -> Iterator[Section]:
    report = incident.report
    if incident.kind == "operational":
        problems = (finding.message for finding in report.findings[:_MOST_FINDINGS])
        yield _section("Problem" if incident.is_open else "Was", *problems)
    elif event.type == "resolved":
        yield _section("Good again", f"{report.recovered_at} passes {_rules(incident)}.")
        yield _section("Bad checkpoints", _span(report))
    elif event.type == "withdrawn":
        yield _section("Judged again", f"{report.checkpoint} no longer fails {_rules(incident)}.")
    else:
        yield from _evidence(report, with_guidance=event.type != "reopened")


def _evidence(report: Report, *, with_guidance: bool) -> Iterator[Section]:
    shown, rest = report.findings[:_MOST_FINDINGS], report.findings[_MOST_FINDINGS:]
    yield _section("Checkpoint", str(report.checkpoint))
    for finding in shown:
        yield _section(finding.rule, finding.message, *_comparisons(finding))
    if rest:
        yield _section("Also", name_some(finding.rule for finding in rest))
    if report.bad_checkpoints > 1:
        yield _section("Bad checkpoints", _span(report))
    none = f"none screened; the base is {report.base}" if report.base else "none screened"
    yield _section("Last good checkpoint", report.last_good or none)
    if report.recovered_at:
        yield _section("Good again", report.recovered_at)
    if with_guidance:
        # Rules that fire together mostly share a cause, and the first is the most severe.
        if causes := next((finding.causes for finding in shown if finding.causes), None):
            yield _section("Likely causes", causes)
        if advice := next((finding.advice for finding in shown if finding.advice), None):
            yield _section("What to try", advice)


def _comparisons(finding: Finding) -> Iterator[str]:
    """A value with a fixed threshold is left to the rule's own message."""
    return (_comparison(c) for c in finding.comparisons if c.baseline_value is not None)


def _comparison(compared: Comparison) -> str:
    value = "unchecked" if compared.value is None else f"{compared.value:.4g}"
    where = f" at {compared.baseline_checkpoint}" if compared.baseline_checkpoint else ""
    return f"{compared.metric} {value}, {compared.baseline} {compared.baseline_value:.4g}{where}"


def _digest_title(event: Event) -> str:
    still_open = [incident for incident in event.incidents if incident.is_open]
    critical = sum(incident.severity is Severity.CRITICAL for incident in still_open)
    return (
        f"First scan of {event.source}: {len(event.incidents):,} incidents, "
        f"{len(still_open):,} open ({critical:,} critical)"
    )


def _digest(incidents: tuple[Snapshot, ...]) -> Iterator[Section]:
    for incident in incidents[:_MOST_DIGEST_ENTRIES]:
        report = incident.report
        state = incident.severity if incident.is_open else f"{incident.severity}, now over"
        last_good = f" Last good: {report.last_good}" if report.last_good else ""
        yield _section(
            str(report.checkpoint),
            f"{_rules(incident)} ({state}). {report.findings[0].message}{last_good}",
        )
    if (more := len(incidents) - _MOST_DIGEST_ENTRIES) > 0:
        yield _section(f"And {more:,} more", "`screener alerts` lists them all.")


def _rules(incident: Snapshot) -> str:
    return name_some((finding.rule for finding in incident.report.findings), limit=2)


def _span(report: Report) -> str:
    return f"{report.bad_checkpoints:,}, from {report.first_bad}"


def _section(label: str, *lines: str) -> Section:
    return Section(_clean(label), tuple(map(_clean, lines)))


def _clean(text: str) -> str:
    return printable(redact(text.strip()))
