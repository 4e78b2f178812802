from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import groupby

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from screener.alerts import announcements
from screener.alerts.incidents import Route, set_condition, update_run
from screener.alerts.wording import compose
from screener.core.depth import Depth
from screener.core.verdicts import Severity
from screener.db.alerts import incidents, silences
from screener.db.owners import OwnedRun
from screener.judge.fold import Criteria
from screener.judge.rules.policy import load_policy
from tests.support import ledgers
from tests.support.measurements import measured
from tests.support.verdicts import COLLAPSED, LOSS_ROSE, NONFINITE


def text_of(event):
    return "\n".join(compose(event).lines)


def let_time_pass(verdicts):
    with verdicts.database.transaction() as connection:
        connection.execute("UPDATE incidents SET due_at = due_at - INTERVAL 2 DAYS")
        connection.execute("UPDATE silences SET expires_at = expires_at - INTERVAL 2 DAYS")
        announcements.publish_overdue(connection)


def silence(verdicts, pattern):
    with verdicts.database.transaction() as connection:
        silences.add(connection, pattern, datetime.now(UTC) + timedelta(hours=1))


def test_many_rules_and_checkpoints_make_one_alert_with_the_evidence(verdicts):
    verdicts.screen(100)
    verdicts.screen(200, COLLAPSED, LOSS_ROSE)
    verdicts.screen(300, NONFINITE, COLLAPSED)
    verdicts.screen(400, LOSS_ROSE)
    (event,) = verdicts.events
    assert compose(event).lines[:-1] == [
        "Critical: Hidden states have collapsed (sft, step 200)",
        "Likely cause: The learning rate is too high.",
        "Go back to: sft/checkpoint-100 (the last good checkpoint).",
        "What to try: Resume with a lower one.",
        "Checkpoint: sft/checkpoint-200",
        "collapsed: Hidden states have collapsed.",
        "dispersion 0.05, peak 0.31 at sft/checkpoint-100",
        "loss_rose: Loss is 12% above its best.",
    ]


def test_escalation_recovery_and_a_later_incident(verdicts):
    for step, findings in enumerate([[LOSS_ROSE], [COLLAPSED], [LOSS_ROSE], [COLLAPSED], [], []]):
        verdicts.screen(step, *findings)
    verdicts.screen(9, NONFINITE)
    assert verdicts.told == ["opened", "escalated", "resolved", "opened"]
    assert "sft/checkpoint-4 passes" in text_of(verdicts.events[2])


def test_findings_below_the_threshold_stay_quiet(verdicts):
    verdicts.route = Route("runs", min_severity=Severity.CRITICAL)
    verdicts.screen(100, LOSS_ROSE)
    verdicts.screen(200, COLLAPSED, LOSS_ROSE)
    (event,) = verdicts.events
    assert "loss_rose" not in text_of(event)
    assert event.incidents[0].report.last_good is None


def test_backfill_neither_repeats_nor_resolves_and_corrects_the_last_good(verdicts):
    for step, findings in [(400, [COLLAPSED]), (300, [COLLAPSED]), (200, []), (100, [])]:
        verdicts.screen(step, *findings)
    (incident,) = verdicts.incidents
    assert verdicts.told == ["opened", "corrected", "corrected"]
    assert "Go back to: sft/checkpoint-200" in text_of(verdicts.events[-1])
    assert (incident.is_open, incident.report.last_good) == (True, "sft/checkpoint-200")


def test_a_bad_checkpoint_found_late_is_told_once_as_over(verdicts):
    verdicts.screen(400)
    verdicts.screen(100)
    verdicts.screen(300, COLLAPSED)
    verdicts.screen(200, COLLAPSED)
    (event,) = verdicts.events
    assert (
        compose(event).title == "Critical, now over: Hidden states have collapsed (sft, step 300)"
    )


def test_trouble_that_backfill_splits_off_is_still_told(verdicts):
    verdicts.screen(300, COLLAPSED)
    verdicts.screen(100, NONFINITE)
    verdicts.screen(200)
    told = [(e.type, e.incidents[0].report.step, e.incidents[0].is_open) for e in verdicts.events]
    assert told == [("opened", 300, True), ("corrected", 100, True), ("corrected", 300, True)]
    assert [incident.is_open for incident in verdicts.incidents] == [True, False]


@pytest.mark.parametrize(
    "no_evidence",
    [{"depth": Depth.EMBEDDINGS}, {"undecided": ["collapsed"]}, {"unreadable": "Bad header."}],
)
def test_recovery_needs_evidence(verdicts, no_evidence):
    verdicts.screen(100, COLLAPSED)
    verdicts.screen(200, **no_evidence)
    assert verdicts.told == ["opened"]
    verdicts.screen(300)
    assert verdicts.told == ["opened", "resolved"]


def test_an_incident_that_cannot_clear_does_not_swallow_new_trouble(verdicts):
    verdicts.screen(100, COLLAPSED)
    for step, findings in [(200, []), (300, [NONFINITE]), (400, [NONFINITE])]:
        verdicts.screen(step, *findings, depth=Depth.WEIGHTS)
    assert verdicts.told == ["opened", "escalated"]
    assert "NaN" in text_of(verdicts.events[1])


def test_a_rule_that_stays_undecided_does_not_hide_the_return_of_another(verdicts):
    verdicts.screen(100, COLLAPSED, LOSS_ROSE)
    verdicts.screen(200, undecided=["loss_rose"])
    verdicts.screen(300, COLLAPSED)
    assert verdicts.told == ["opened", "escalated"]


def test_newest_first_under_the_default_policy_gives_one_alert(verdicts):
    criteria = Criteria(load_policy())
    healthy, collapsed = (0.3, 1.0), (0.02, 2.5)
    for step, (dispersion, loss) in [(4, collapsed), (1, healthy), (3, collapsed), (2, healthy)]:
        measurement = measured(step, hidden_dispersion=dispersion, bits_per_byte_prose=loss)
        with verdicts.database.transaction() as connection:
            ledgers.record(connection, measurement, criteria)
            update_run(connection, OwnedRun(ledgers.OWNER, "/sft"), verdicts.route)
    event, *corrections = verdicts.events
    assert {correction.type for correction in corrections} == {"corrected"}
    assert "is 0.02, from a peak of 0.3" in text_of(event)
    assert verdicts.incidents[0].report.last_good == "sft/checkpoint-2"


def test_screening_the_same_files_again_changes_nothing(verdicts):
    for step in (100, 200):
        verdicts.screen(step, COLLAPSED)
    verdicts.screen(100, COLLAPSED, recipe="other text")
    verdicts.screen(200, depth=Depth.SAMPLE)
    assert verdicts.told == ["opened"]


def test_an_unreadable_checkpoint_alerts_and_its_repair_resolves(verdicts):
    verdicts.screen(100, unreadable="Run git lfs pull.")
    verdicts.screen(100, version="b", depth=Depth.SAMPLE)
    assert verdicts.told == ["opened", "resolved"]
    assert "Run git lfs pull." in text_of(verdicts.events[0])


def test_resuming_from_before_the_collapse_recovers_once_and_can_fail_anew(verdicts):
    for step in (200, 300, 400):
        verdicts.screen(step, COLLAPSED)
    later = datetime(2026, 6, 1, tzinfo=UTC)
    verdicts.screen(200, version="b", saved_at=later)
    assert verdicts.told == ["opened", "resolved"]
    verdicts.screen(300, COLLAPSED, version="b", saved_at=later + timedelta(hours=1))
    assert verdicts.told == ["opened", "resolved", "opened"]


def test_an_old_final_model_does_not_vouch_for_later_training(verdicts):
    verdicts.screen(None, name="final")
    verdicts.screen(900, COLLAPSED, saved_at=datetime.now(UTC) + timedelta(hours=1))
    assert verdicts.incidents[0].is_open


def test_rejudging_that_moves_the_onset_corrects_the_alert(verdicts):
    verdicts.screen(100, COLLAPSED)
    verdicts.screen(200, COLLAPSED)
    verdicts.screen(100)
    assert verdicts.told == ["opened", "corrected"]


def test_a_verdict_that_keeps_changing_cannot_flap(verdicts):
    for _ in range(4):
        verdicts.screen(100, COLLAPSED)
        verdicts.screen(100)
    assert verdicts.told == ["opened", "withdrawn", "reopened"]
    let_time_pass(verdicts)
    assert verdicts.told == ["opened", "withdrawn", "reopened", "withdrawn"]
    assert len(verdicts.incidents) == 1


def test_a_value_that_hovers_at_its_threshold_is_one_incident(verdicts):
    for step, bad in enumerate("x.x..x.x....x...."):
        verdicts.screen(step, *[LOSS_ROSE] * (bad == "x"))
    assert verdicts.told == ["opened", "resolved", "reopened"]
    assert "Checkpoint: sft/checkpoint-2\n" in text_of(verdicts.events[2])
    verdicts.screen(17)
    [incident] = verdicts.incidents
    assert incident.due_at <= datetime.now(UTC) + announcements.SETTLING_TIME
    let_time_pass(verdicts)
    verdicts.screen(18, LOSS_ROSE)
    assert verdicts.told[3:] == ["resolved", "opened"]


def test_flapping_hides_neither_other_trouble_nor_the_end(verdicts):
    for step, findings in enumerate([[LOSS_ROSE], [], [LOSS_ROSE], [], [NONFINITE]]):
        verdicts.screen(step, *findings)
    assert verdicts.told == ["opened", "resolved", "reopened", "opened"]
    let_time_pass(verdicts)
    assert verdicts.told[4:] == ["resolved"]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations(range(6)))
@pytest.mark.slow
def test_flapping_is_one_incident_in_any_arrival_order(verdicts, order):
    verdicts.forget()
    for step in order:
        verdicts.screen(step, *[LOSS_ROSE] * (step % 2))
    assert [incident.is_open for incident in verdicts.incidents] == [True]
    assert verdicts.told.count("opened") == 1


@pytest.mark.parametrize("resumed", [(250, 350, 450), (150, 300, 450)])
def test_a_restart_that_saves_at_other_steps_recovers_and_can_fail_anew(verdicts, resumed):
    criteria = Criteria(load_policy(["integrity"]))
    saves = [
        (100, 0),
        (200, 0),
        (300, 1),
        (400, 1),
        (500, 1),
        *zip(resumed, (0, 0, 1), strict=True),
    ]
    for hour, (step, nans) in enumerate(saves):
        saved_at = datetime(2026, 6, 1, hour, tzinfo=UTC)
        measurement = measured(step, version=str(hour), saved_at=saved_at, nonfinite_values=nans)
        with verdicts.database.transaction() as connection:
            ledgers.record(connection, measurement, criteria)
            update_run(connection, OwnedRun(ledgers.OWNER, "/sft"), verdicts.route)
    assert [kind for kind in verdicts.told if kind != "corrected"] == [
        "opened",
        "resolved",
        "opened",
    ]
    report = verdicts.events[-1].incidents[0].report
    assert (report.step, report.last_good) == (450, f"sft/checkpoint-{resumed[1]}")


def test_a_verdict_that_becomes_undecided_is_not_withdrawn(verdicts):
    verdicts.screen(100, COLLAPSED)
    verdicts.screen(100, undecided=["collapsed"])
    assert verdicts.told == ["opened"]
    verdicts.screen(200)
    assert verdicts.told == ["opened", "resolved"]


def test_episodes_that_merge_and_split_again_are_not_told_again(verdicts):
    for step, findings in [(1, [COLLAPSED]), (2, []), (3, [LOSS_ROSE]), (2, [LOSS_ROSE]), (2, [])]:
        verdicts.screen(step, *findings)
    assert verdicts.told == ["opened", "resolved", "opened", "corrected", "corrected"]
    assert [incident.is_open for incident in verdicts.incidents] == [False, True]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.booleans(), min_size=6, max_size=6), st.permutations(range(6)))
@pytest.mark.slow
def test_any_arrival_order_tells_of_each_stretch_and_alerts_at_most_once(verdicts, bad, order):
    verdicts.forget()
    for step in order:
        own_rule = replace(COLLAPSED, rule=f"trouble_{bad[:step].count(False)}")
        verdicts.screen(step, *[own_rule] * bad[step])
    with verdicts.database.transaction() as connection:
        update_run(connection, OwnedRun(ledgers.OWNER, "/sft"), verdicts.route)
    opened = [e.incidents[0].report.step for e in verdicts.events if e.type == "opened"]
    described = {event.incidents[0].report.step for event in verdicts.events}
    stretches = [set(steps) for is_bad, steps in groupby(range(6), bad.__getitem__) if is_bad]
    assert len(verdicts.incidents) == len(stretches)
    assert all(s & described and sum(step in s for step in opened) <= 1 for s in stretches)
    assert sum(incident.is_open for incident in verdicts.incidents) == bad[-1]
    assert set(verdicts.told) <= {"opened", "corrected", "resolved"}


def test_a_first_scan_gives_one_digest_and_follow_ups_join_its_thread(verdicts):
    for run in "abc":
        verdicts.screen(100, COLLAPSED, run=run, first_scan=True)
    assert verdicts.told == []
    verdicts.end_first_scan()
    verdicts.end_first_scan()
    verdicts.screen(200, COLLAPSED, run="a")
    verdicts.screen(200, run="b")
    digest = verdicts.events[0]
    assert verdicts.told == ["digest", "resolved"]
    assert compose(digest).title == "Summary of runs: 3 incidents, 3 open (3 critical)"
    assert {incident.told.thread for incident in verdicts.incidents} == {digest.id}


def test_a_single_problem_on_first_scan_is_a_normal_alert_with_the_whole_picture(verdicts):
    verdicts.screen(100, LOSS_ROSE, run="rejudged", first_scan=True)
    verdicts.screen(100, run="rejudged", first_scan=True)
    for step, findings in [(300, [COLLAPSED]), (200, [COLLAPSED]), (100, [])]:
        verdicts.screen(step, *findings, first_scan=True)
    verdicts.end_first_scan()
    assert verdicts.told == ["opened"]
    assert "Go back to: sft/checkpoint-100" in text_of(verdicts.events[0])


def test_a_first_scan_that_never_ends_still_gives_its_digest(verdicts):
    for run in "ab":
        verdicts.screen(100, COLLAPSED, run=run, first_scan=True)
    let_time_pass(verdicts)
    assert verdicts.told == ["digest"]


def test_only_what_is_still_open_is_told_when_a_silence_expires(verdicts):
    silence(verdicts, "team")
    verdicts.screen(100, COLLAPSED, run="team/open", first_scan=True)
    verdicts.screen(100, COLLAPSED, run="team/over")
    verdicts.screen(200, run="team/over")
    verdicts.screen(100, COLLAPSED, run="teammate")
    verdicts.end_first_scan()
    assert [event.incidents[0].subject for event in verdicts.events] == ["teammate"]
    let_time_pass(verdicts)
    assert [event.incidents[0].subject for event in verdicts.events] == ["teammate", "team/open"]


def test_a_silence_holds_an_escalation_but_not_a_recovery(verdicts):
    verdicts.screen(100, LOSS_ROSE)
    silence(verdicts, "s*")
    verdicts.screen(200, COLLAPSED)
    verdicts.screen(300)
    let_time_pass(verdicts)
    assert verdicts.told == ["opened", "resolved"]


def test_an_operational_condition_is_told_once_however_it_is_worded(verdicts):
    for problem in (None, "2h behind.", "3h behind: https://cdn.test/x?Signature=abc", None, None):
        with verdicts.database.transaction() as connection:
            set_condition(connection, "behind", problem, verdicts.route)
    assert [compose(e).title for e in verdicts.events] == [
        "Needs attention: runs",
        "Resolved: runs",
    ]
    assert "Signature" not in repr(verdicts.incidents)


def test_pruning_keeps_what_is_open_or_unsent_and_nothing_is_told_again(verdicts, deliver):
    for run, step, findings in [
        ("over", 1, [COLLAPSED]),
        ("over", 2, []),
        ("open", 1, [NONFINITE]),
    ]:
        verdicts.screen(step, *findings, run=run)
    deliver()
    verdicts.screen(2, run="unsent")
    verdicts.screen(1, COLLAPSED, run="unsent")
    with verdicts.database.transaction() as connection:
        incidents.prune(connection, connection.now)
    verdicts.screen(3, run="over")
    assert [event.incidents[0].subject for event in verdicts.events] == ["open", "unsent"]
