"""Trains healthy and faulty runs, screens them at each depth, and scores the verdicts.

It can be stopped and started again. Once everything is measured, it only judges.
"""

import argparse
from pathlib import Path

from benchmarks.validation import report
from benchmarks.validation.measuring import Measurements
from benchmarks.validation.plan import LINEAGES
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
    parser.add_argument(
        "--tuning", action="store_true", help="use the seeds that thresholds are chosen on"
    )
    options = parser.parse_args()
    policy = load_policy(options.policy)
    workspace = Workspace(options.work.resolve())
    lineages = [lineage for lineage in LINEAGES if lineage.tuning == options.tuning]

    untrained = [x for x in lineages if not all(workspace.is_trained(x, run) for run in x.runs)]
    if untrained:
        if not options.prose or not all(file.is_file() for file in options.prose):
            parser.error("there are runs to train, so --prose must name existing text files")
        from benchmarks.validation.training import train_missing  # Judging alone needs no torch.

        train_missing(workspace, untrained, options.prose)
    with Measurer(Resources()) as measurer:
        _report(Study(workspace, Measurements(workspace, measurer), lineages), policy)


def _report(study: Study, policy: Policy) -> None:
    by_depth = {depth: study.outcomes(policy, depth) for depth in Depth}
    report.print_totals("All rules", by_depth)
    report.print_errors(by_depth[Depth.PROBE])
    report.print_faults(by_depth)
    for depth in (Depth.PROBE, Depth.WEIGHTS):
        report.print_rules(f"Each rule at depth {depth}", policy, by_depth[depth])
    signals = load_policy([str(_SIGNALS)])
    report.print_rules("Each candidate signal", signals, study.outcomes(signals, Depth.WEIGHTS))
    report.print_gap_agreement(study)
    report.print_public_models(study, policy, list(Depth))


if __name__ == "__main__":
    try:
        main()
    except ScreenerError as error:
        raise SystemExit(str(error)) from None
