"""What a person can do about an incident: accept the change, or silence it."""

import glob
from dataclasses import replace
from datetime import timedelta
from functools import cache

from screener.core.errors import UsageError
from screener.db.alerts import incidents, silences
from screener.db.alerts.incidents import Incident
from screener.db.alerts.silences import Silence
from screener.db.database import Connection
from screener.db.runs import judgements
from screener.db.runs.reading import read
from screener.judge.entry import Entry
from screener.judge.fold import Criteria, judge_run
from screener.judge.judgement import Finding
from screener.judge.rules.policy import load_policy


def can_accept(connection: Connection, incident: Incident) -> bool:
    """Accepting moves the baselines, so it cannot cure a finding that stands without them."""
    if not (incident.is_open and incident.extent.focus):
        return False
    findings = incident.report.findings
    entry = next(read(connection, [incident.extent.focus]), None)
    if entry is None or not all(_rests_on_a_baseline(finding, entry) for finding in findings):
        return False
    # A rule may look at the base, and yet fire on the model alone.
    [alone] = judge_run([entry.measurement], _default_criteria())
    return {each.rule for each in alone.findings}.isdisjoint(each.rule for each in findings)


def _rests_on_a_baseline(finding: Finding, entry: Entry) -> bool:
    return any(each.baseline or each.metric in entry.derived for each in finding.comparisons)


@cache
def _default_criteria() -> Criteria:
    """The store does not keep the owner's own policy, which nearly always extends this one."""
    return Criteria(load_policy())


def accept(connection: Connection, incident: Incident, *, accepted: bool) -> None:
    """Baselines start afresh at each of its checkpoints, once the daemon has judged them again."""
    name = f"Incident {incident.id}"
    if not (accepted or incident.report.accepted):
        raise UsageError(f"{name} has not been accepted.")
    if accepted and not incident.is_open:
        raise UsageError(f"{name} is over, so there is nothing to accept.")
    if accepted and not can_accept(connection, incident):
        raise UsageError(
            f"{name} is a fault and not a change, so it cannot be accepted. "
            "Mute it with --silence 1d, or turn its rule off in a policy."
        )
    judgements.set_accepted(connection, incident.run, incident.extent.results, accepted=accepted)
    incident.report = replace(incident.report, accepted=accepted)
    incidents.save(connection, incident)


def silence(connection: Connection, incident: Incident, length: timedelta) -> Silence:
    """Silence the incident's run or, if it is operational, its one condition."""
    until, reason = connection.now + length, f"incident {incident.id}"
    return silences.add(connection, glob.escape(incident.key), until, reason)
