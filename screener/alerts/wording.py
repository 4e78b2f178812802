"""Puts an event into words. Every destination, and the page, shows the same ones."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import quote

from screener.core.text import name_some, printable, redact
from screener.core.verdicts import Severity
from screener.db.alerts.incidents import Report
from screener.db.alerts.outbox import Event, Snapshot
from screener.judge.judgement import Comparison, Finding
from screener.measure.metrics import catalog

# More than this is not read on a phone, and would near Slack's limit on a message's size.
_MOST_FINDINGS = 4
_MOST_DIGEST_ENTRIES = 15
_LAST_GOOD = "the last good checkpoint"
_TOO_LITTLE = frozenset({"under_adapted", "still_learning", "barely_tuned"})
_DELETED = "None of the run's checkpoints is left."
_UNWATCHED = "It was excluded, or its entry was removed. That does not mean that it has recovered."


@dataclass(frozen=True)
class MessageSection:
    label: str
    lines: tuple[str, ...]
    is_evidence: bool = False
    """It backs the rest up, and may be set in smaller type."""


@dataclass(frozen=True)
class Message:
    """Plain text with no control characters and no secrets."""

    title: str
    sections: tuple[MessageSection, ...]
    footer: str
    link: str | None = None
    """The address of the daemon's page for it."""

    @property
    def lines(self) -> list[str]:
        lines = [self.title]
        for section in self.sections:
            first, *rest = section.lines
            lines += [f"{section.label}: {first}", *rest]
        return [*lines, *filter(None, [self.link]), self.footer]


def compose(event: Event) -> Message:
    footer, path = f"screener, {event.created_at:%Y-%m-%d %H:%M} UTC", ""
    if event.type == "test":
        title, sections = "Test message", [_section("Result", "Alerts will arrive here.")]
    elif bulletin := event.bulletin:
        title = bulletin.title
        sections = [_section(label, *lines) for label, lines in bulletin.sections.items() if lines]
        path = f"run?name={quote(bulletin.run_key)}" if bulletin.run_key else ""
    elif event.type == "digest":
        title, sections = _digest_title(event), list(_digest(event.incidents))
    else:
        (incident,) = event.incidents
        title, sections = _title(event, incident), list(_body(event, incident))
        if incident.id:
            footer = f"`screener alerts {incident.id}` shows the details. {footer}"
            path = f"incidents/{incident.id}"
    link = event.page_url and f"{event.page_url}/{path}"
    return Message(_clean(title), tuple(sections), footer, link)


def where(incident: Snapshot) -> str:
    report = incident.report
    if report.step is None:
        return report.checkpoint or incident.subject
    return f"{incident.subject}, step {report.step}"


def guidance(incident: Snapshot) -> Iterator[MessageSection]:
    """The sections that a person needs in order to decide what to do."""
    report = incident.report
    # Rules that fire together mostly share a cause, and the first is the most severe.
    if causes := next((finding.causes for finding in report.findings if finding.causes), None):
        yield _section("Likely cause", causes)
    if report.recovered_at:
        yield _section("Good again", report.recovered_at)
    elif report.deleted or report.unwatched:
        yield _section("Ended", _DELETED if report.deleted else _UNWATCHED)
    elif incident.is_open and not _is_unharmed(incident):
        yield _section("Go back to", _resume_point(incident))
    if report.bad_checkpoints > 1:
        yield _section("Bad checkpoints", _span(report))
    advice = (
        each.advice
        if incident.unscreened
        else advice_for(each, report.last_good, incident.go_back_to)
        for each in report.findings
    )
    if incident.is_open and (first := next(filter(None, advice), None)):
        yield _section("What to try", first)


def stopped_too_soon(rules: Iterable[str]) -> bool:
    """Such a run has lost nothing, so there is nothing to go back from."""
    return _TOO_LITTLE.issuperset(rules)


def _is_unharmed(incident: Snapshot) -> bool:
    return stopped_too_soon(finding.rule for finding in incident.report.findings)


def evidence(finding: Finding) -> MessageSection:
    """The values that a rule compared are added only where its message gives no figure."""
    compared = [] if re.search(r"\d", finding.message) else finding.comparisons
    figures = (_comparison(each) for each in compared if each.baseline_value is not None)
    return _section(finding.rule, finding.message, *figures, is_evidence=True)


def _title(event: Event, incident: Snapshot) -> str:
    subject, severity = incident.subject, incident.severity
    if event.type == "withdrawn" and incident.report.unwatched:
        what = subject if incident.kind == "operational" else _what_and_where(incident)
        return f"No longer watched: {what}"
    if incident.kind == "operational":
        return f"{'Resolved' if event.type == 'resolved' else 'Needs attention'}: {subject}"
    what = _what_and_where(incident)
    match event.type:
        case "resolved" if incident.successor:
            return f"Over, but in trouble again: {subject}"
        case "resolved" if incident.bad_final:
            return f"Recovered, but its final model is still bad: {subject}"
        case "resolved":
            return f"Recovered: {subject}"
        case "withdrawn" if incident.report.deleted:
            return f"Ended: {what}"
        case "withdrawn":
            return f"{'Accepted' if incident.report.accepted else 'Withdrawn'}: {what}"
        case "escalated" | "reopened" | "corrected" if incident.is_open:
            return f"{event.type.capitalize()} ({severity}): {what}"
        case _:
            return f"{severity.capitalize()}{'' if incident.is_open else ', now over'}: {what}"


def _body(event: Event, incident: Snapshot) -> Iterator[MessageSection]:
    report = incident.report
    shown, rest = report.findings[:_MOST_FINDINGS], report.findings[_MOST_FINDINGS:]
    if incident.successor:
        yield _section("Still in trouble", f"Incident {incident.successor} of this run is open.")
    elif incident.waiting and not incident.is_open:
        yield _section("Not yet screened", f"{_saves(incident.waiting)} of this run.")
    if (final := incident.bad_final) and not incident.successor:
        yield _section(
            "Still bad", f"The final model, {final}, has not been replaced. Do not use it."
        )
    if event.type == "withdrawn" and report.unwatched:
        yield _section("Ended", _UNWATCHED)
    if incident.kind == "operational":
        yield _section("Problem" if incident.is_open else "Was", *(f.message for f in shown))
    elif event.type == "resolved":
        yield _section("Good again", f"{report.recovered_at} passes screening.")
        yield _section("Was", _what_and_where(incident))
        yield _section("Bad checkpoints", _span(report))
    elif event.type == "withdrawn" and report.deleted:
        yield _section("Deleted", _DELETED)
    elif event.type == "withdrawn":
        if not report.unwatched:
            passes = f"{report.checkpoint} no longer fails {_rules(incident)}."
            yield _section("Judged again", passes)
    else:
        yield from guidance(incident)
        yield _section("Checkpoint", str(report.checkpoint), is_evidence=True)
        yield from map(evidence, shown)
        yield from (_section(*change, is_evidence=True) for change in report.changes)
        if rest:
            yield _section("Also", name_some(finding.rule for finding in rest), is_evidence=True)


def _what_and_where(incident: Snapshot) -> str:
    return f"{incident.report.findings[0].headline} ({where(incident)})"


def _resume_point(incident: Snapshot) -> str:
    report, left = incident.report, incident.latest_good
    soon = incident.resume_point and incident.resume_point.rotating
    warning = " Copy it now: this run deletes old checkpoints." if soon else ""
    if incident.unscreened:
        so_far = f" The latest good one so far is {left}." if left else ""
        return (
            f"not known yet. {_saves(incident.unscreened)} before it must still be screened, and "
            f"the trouble may have begun sooner.{so_far}"
        )
    if left and left == report.last_good:
        return f"{left} ({_LAST_GOOD}).{warning}"
    gone = f"The last good checkpoint, {report.last_good}, is gone"
    if left:
        return f"{left} (the latest good one that is left).{warning} {gone}."
    why = f"{gone}, and no other is left" if report.last_good else "No good checkpoint was seen"
    return f"{f'{report.base} (the base)' if report.base else 'nothing'}. {why}."


def advice_for(finding: Finding, last_good: str | None, left: str | None) -> str:
    """A rule's advice, reworded if the last good checkpoint that it names is gone."""
    if left:
        return finding.advice if left == last_good else finding.advice.replace(_LAST_GOOD, left)
    advice = re.sub(f"Resume (again )?from {_LAST_GOOD}", "Start again", finding.advice)
    return " ".join(each for each in re.split(r"(?<=\.) ", advice) if _LAST_GOOD not in each)


def _comparison(compared: Comparison) -> str:
    value = "unchecked" if compared.value is None else f"{compared.value:.4g}"
    at = f" at {compared.baseline_checkpoint}" if compared.baseline_checkpoint else ""
    title = catalog.title(compared.metric)
    return f"{title} {value}, {compared.baseline} {compared.baseline_value:.4g}{at}"


def _digest_title(event: Event) -> str:
    still_open = [incident for incident in event.incidents if incident.is_open]
    critical = sum(incident.severity is Severity.CRITICAL for incident in still_open)
    return (
        f"Summary of {event.source}: {len(event.incidents):,} incidents, "
        f"{len(still_open):,} open ({critical:,} critical)"
    )


def _digest(incidents: tuple[Snapshot, ...]) -> Iterator[MessageSection]:
    for incident in incidents[:_MOST_DIGEST_ENTRIES]:
        report = incident.report
        state = incident.severity if incident.is_open else f"{incident.severity}, now over"
        is_harmed = incident.is_open and not _is_unharmed(incident)
        can_resume = is_harmed and (report.last_good or incident.unscreened)
        back = f" Go back to: {_resume_point(incident)}" if can_resume else ""
        yield _section(
            f"{incident.id}. {report.checkpoint}",
            f"{report.findings[0].headline} ({state}: {_rules(incident)}).{back}",
        )
    if (more := len(incidents) - _MOST_DIGEST_ENTRIES) > 0:
        yield _section(f"And {more:,} more", "`screener alerts` lists them all.")


def _rules(incident: Snapshot) -> str:
    return name_some((finding.rule for finding in incident.report.findings), limit=2)


def _saves(count: int) -> str:
    return f"{count:,} save{'s' if count > 1 else ''}"


def _span(report: Report) -> str:
    return f"{report.bad_checkpoints:,}, from {report.first_bad}"


def _section(label: str, *lines: str, is_evidence: bool = False) -> MessageSection:
    return MessageSection(_clean(label), tuple(map(_clean, lines)), is_evidence)


def _clean(text: str) -> str:
    return printable(redact(text.strip()))
