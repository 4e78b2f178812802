"""Trains healthy and faulty runs, screens them at each depth, and scores the verdicts.

It can be stopped and started again. Once everything is measured, it only judges.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.validation import report
from benchmarks.validation.measuring import DEPTHS, Measurements
from benchmarks.validation.plan import HELD_OUT, TUNING, lineage
from benchmarks.validation.verdicts import Study
from benchmarks.validation.workspace import Workspace
from screener.core.depth import Depth
from screener.core.errors import ScreenerError
from screener.core.resources import Resources
from screener.judge.rules.policy import Policy, load_policy
from screener.measure.measurer import Measurer

_SIGNALS = Path(__file__).with_name("signals.yaml")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.validation", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="folder for 15 GB of checkpoints")
    parser.add_argument("--prose", type=Path, nargs="+", default=[], help="WikiText-2 files")
    parser.add_argument("--policy", action="append", default=[], help="a pack or file to score")
    chosen_on = f"thresholds were chosen on {' '.join(TUNING)}"
    parser.add_argument("--lineages", nargs="+", default=HELD_OUT, help=chosen_on)
    parser.add_argument(
        "--so-far", action="store_true", help="score the runs that are trained, and no public model"
    )
    options = parser.parse_args()
    policy = load_policy(options.policy)
    workspace = Workspace(options.work.resolve())
    lineages = [lineage(name) for name in options.lineages]
    if options.so_far:
        lineages = [found for each in lineages if (found := workspace.so_far(each)).runs]

    untrained = [x for x in lineages if not all(workspace.is_trained(x, run) for run in x.runs)]
    if untrained:
        if not options.prose or not all(file.is_file() for file in options.prose):
            parser.error("there are runs to train, so --prose must name existing text files")
        from benchmarks.validation.training import train_missing  # Judging alone needs no torch.

        train_missing(workspace, untrained, options.prose)
    with Measurer(Resources()) as measurer:
        study = Study(workspace, Measurements(workspace, measurer), lineages)
        _report(study, policy)
        if not options.so_far:
            report.print_public_models(study, policy, DEPTHS)


def _report(study: Study, policy: Policy) -> None:
    by_depth = {depth: study.outcomes(policy, depth) for depth in DEPTHS}
    undeclared = replace(study, declares_domains=False)
    told_less = {
        "probe, no --domain": undeclared.outcomes(policy, Depth.PROBE),
        "the same, no log": replace(undeclared, keeps_logs=False).outcomes(policy, Depth.PROBE),
    }
    report.print_totals(by_depth | told_less)
    for title, outcomes in {"probe": by_depth[Depth.PROBE], **told_less}.items():
        report.print_errors(title, outcomes)
    report.print_faults(by_depth)
    report.print_instabilities(by_depth[Depth.PROBE])
    for depth in (Depth.PROBE, Depth.WEIGHTS):
        report.print_rules(f"Each rule at depth {depth}", policy, by_depth[depth])
    signals = load_policy([str(_SIGNALS)])
    report.print_rules("Each candidate signal", signals, study.outcomes(signals, Depth.WEIGHTS))
    report.print_gap_agreement(study)


if __name__ == "__main__":
    try:
        main()
    except ScreenerError as error:
        raise SystemExit(str(error)) from None
