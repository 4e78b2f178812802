"""The study's tables."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from statistics import median

from scipy.stats import spearmanr

from benchmarks.harness import print_table
from benchmarks.validation.plan import INSTABILITIES, PUBLIC_MODELS, Fault, Lineage
from benchmarks.validation.scoring import (
    Count,
    Outcome,
    collapses_found,
    early_warnings,
    false_alarms,
    false_alarms_alone,
    harm_limits,
    hits,
    precision,
)
from benchmarks.validation.truth import Label
from benchmarks.validation.verdicts import Study
from screener.core.depth import Depth
from screener.judge.fold import Criteria, judge_run
from screener.judge.judgement import Result
from screener.judge.rules.policy import Policy
from screener.measure.measurement import Measurement

ByDepth = Mapping[Depth, list[Outcome]]

_FAULTY = (Label.HARMED, Label.UNDER_ADAPTED, Label.UNTRAINED_TOKENS)
_SCORES = (*(f"{label} runs" for label in _FAULTY), "healthy checkpoints")
_GAPS = {
    f"{domain}{form.replace('_', ', ')}": (f"gap_{domain}{form}", f"bits_per_byte_{domain}")
    for domain in ("math", "code")
    for form in ("", "_centered")
}
_BASES = {"HuggingFaceTB/SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M"}


def print_totals(by_case: Mapping[str, list[Outcome]]) -> None:
    print("\n## Warned or worse (tiny + pretrained)")
    counts = {
        "collapsed, alone": collapses_found,
        "healthy, alone": false_alarms_alone,
        "warned before the loss": early_warnings,
    }
    rows = [
        [case, *_scores(found), *(count(found) for count in counts.values())]
        for case, found in by_case.items()
    ]
    print_table(["case", *_SCORES, *counts], rows)


def print_instabilities(outcomes: list[Outcome]) -> None:
    print("\n## Unstable runs")
    rows = []
    for fault in INSTABILITIES:
        runs = [o for o in outcomes if o.run.fault is fault]
        leads = [o.lead if o.lead is not None else "never" for o in runs if o.diverges_at]
        first = [next((c.fired for c in o.checkpoints if c.flagged()), {}) for o in runs]
        rules = Counter(rule for fired in first for rule in fired)
        unseen = Count.of(o.flagged() for o in runs if not o.diverges_at)
        rows.append([fault, early_warnings(runs), leads, unseen, dict(rules)])
    headings = ["warned before the loss", "lead in steps", "warned, loss never rose", "first rules"]
    print_table(["fault", *headings], rows)


def print_rules(title: str, policy: Policy, outcomes: list[Outcome]) -> None:
    """Each rule that fired at all."""
    print(f"\n## {title} (tiny + pretrained)")
    fired = [rule for rule in policy.rules if any(o.flagged(rule.name) for o in outcomes)]
    rows = [
        [r.name, r.severity, *_scores(outcomes, r.name), _percent(precision(outcomes, r.name))]
        for r in fired
    ]
    print_table(["rule", "severity", *_SCORES, "precision"], rows)
    print("\nNever fired:", ", ".join(rule.name for rule in policy.rules if rule not in fired))


def print_faults(by_depth: ByDepth) -> None:
    print("\n## Faulty runs warned about, by fault and depth")
    rows = []
    for fault in Fault:
        runs = {d: [o for o in found if o.run.fault is fault] for d, found in by_depth.items()}
        counts = [
            Count.of(o.flagged() for o in found if o.ending.label in _FAULTY)
            for found in runs.values()
        ]
        deepest = runs[list(by_depth)[-1]]
        harmful = any(o.ending.label is Label.HARMED for o in deepest)
        limits = harm_limits(deepest) if harmful else (None, None)
        rows.append([fault, *counts, hits(deepest, Label.MILD), *(_percent(x, 1) for x in limits)])
    print_table(["fault", *by_depth, "mild runs", "least harm caught", "most harm missed"], rows)


def print_errors(title: str, outcomes: list[Outcome]) -> None:
    print(f"\n## Every miss and false alarm: {title}")
    rows = [
        [
            f"{o.lineage.name}/{o.run.name}",
            o.ending.label,
            _percent(o.ending.harm, 1),
            _percent(o.ending.gain, 1),
            ", ".join(dict.fromkeys(rule for c in o.checkpoints for rule in c.fired)) or "–",
        ]
        for o in outcomes
        if (o.ending.label in _FAULTY and not o.flagged()) or false_alarms([o]).flagged
    ]
    print_table(["run", "truth", "held-out harm", "held-out gain", "fired"], rows)


def print_public_models(study: Study, policy: Policy, depths: Iterable[Depth]) -> None:
    print("\n## Public models")

    def judged(repo: str, depth: Depth) -> Result:
        base = study.measurements.of_public(_BASES[repo], depth) if repo in _BASES else None
        return judge_run([study.measurements.of_public(repo, depth)], Criteria(policy), base)[0]

    rows = [[repo, *(_verdict(judged(repo, depth)) for depth in depths)] for repo in PUBLIC_MODELS]
    print_table(["model", *depths], rows)


def print_gap_agreement(study: Study) -> None:
    print("\n## Spearman of the gap with domain loss (the paper's claim needs a negative value)")

    def measured(lineage: Lineage, *, pretraining: bool) -> list[Measurement]:
        runs = [lineage.runs[0]] if pretraining else lineage.runs
        return [
            study.measurements.of_checkpoint(lineage, run, step, Depth.PROBE)
            for run in runs
            for step in run.saves
            if pretraining or not run.from_scratch
        ]

    tiny = [lineage for lineage in study.lineages if not lineage.hub_model]
    groups = {
        "tiny pretraining (median)": [measured(lineage, pretraining=True) for lineage in tiny],
        "tiny fine-tunes (median)": [measured(lineage, pretraining=False) for lineage in tiny],
        **{
            f"{lineage.name} fine-tunes": [measured(lineage, pretraining=False)]
            for lineage in study.lineages
            if lineage.hub_model
        },
    }
    rows = [
        [name, len(sets[0]), *(_agreement(sets, *metrics) for metrics in _GAPS.values())]
        for name, sets in groups.items()
        if sets
    ]
    print_table(["checkpoints", "n", *_GAPS], rows)


def _agreement(sets: list[list[Measurement]], gap: str, loss: str) -> str:
    def spearman(found: list[Measurement]) -> float:
        columns = ([m.readings.get(metric) for m in found] for metric in (gap, loss))
        return spearmanr(*columns).statistic

    return f"{median(map(spearman, sets)):+.2f}"


def _scores(outcomes: list[Outcome], rule: str | None = None) -> list[str]:
    def by_kind(count: Callable[[list[Outcome]], Count]) -> str:
        tiny = [o for o in outcomes if not o.lineage.hub_model]
        return f"{count(tiny)} + {count([o for o in outcomes if o.lineage.hub_model])}"

    faulty = [by_kind(lambda found, label=label: hits(found, label, rule)) for label in _FAULTY]
    return [*faulty, by_kind(lambda found: false_alarms(found, rule))]


def _verdict(result: Result) -> str:
    rules = ", ".join(finding.rule for finding in result.findings)
    return f"{result.verdict} ({rules})" if rules else result.verdict


def _percent(share: float | None, digits: int = 0) -> str:
    return "–" if share is None else f"{share:.{digits}%}"
