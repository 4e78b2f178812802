"""The passes over a checkpoint. Each fills in a blank stage, and needs nothing from another."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from screener.checkpoints.behaviour import behaviour_of, spelling_digest
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.config import architecture, predicts_text
from screener.core.depth import Depth
from screener.core.errors import ProbeFailedError, UnloadableError, UnreadableError
from screener.core.resources import Resources
from screener.measure.embeddings.metrics import measure_embeddings
from screener.measure.faults import check_faults
from screener.measure.faults.settings import check_settings
from screener.measure.measurement import Description, Signature, Stage
from screener.measure.metrics.chat import SAMPLE_ANSWERS
from screener.measure.metrics.forward import FAILURES
from screener.measure.probe.prober import Prober
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe
from screener.measure.tensors.scan import scan_weights
from screener.sources.identity import files_digest


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    recipe: Recipe
    resources: Resources
    prober: Prober
    no_probe: str | None
    """Why there can be no forward pass."""


def _embeddings(job: Job, blank: Stage) -> Stage:
    checkpoint, files = job.checkpoint, job.checkpoint.weights.files
    found = measure_embeddings(
        checkpoint,
        job.recipe.token_domains,
        sampled=blank.depth is Depth.SAMPLE,
        threads=job.resources.thread_count,
    )
    check_faults(checkpoint, found.input_sample, found.output_sample, found.readings)
    check_settings(checkpoint, behaviour := behaviour_of(checkpoint), found.readings)
    description = Description(
        layout=checkpoint.weights.layout,
        architecture=architecture(checkpoint.config),
        parameters=checkpoint.parameters,
        tokenizer_family=checkpoint.vocabulary.family if checkpoint.vocabulary else None,
        cosine_histogram=found.cosine_histogram,
        settings=behaviour,
        side_files=spelling_digest(checkpoint),
    )
    # Each file stands for its tensors, which shows a shard of another step with no download.
    published = {f.name: {f.name: int(f.sha256[:16], 16)} for f in files if f.sha256}
    signature = Signature(files_digest(files), tensor_digests=published)
    return replace(blank, readings=found.readings, description=description, signature=signature)


def _tensors(job: Job, blank: Stage) -> Stage:
    readings = Readings()
    signature = scan_weights(job.checkpoint, readings, job.resources.thread_count)
    return replace(blank, readings=readings, signature=signature)


def _answers(job: Job, blank: Stage) -> Stage:
    """They only illustrate a finding, so a failure here says nothing of the checkpoint."""
    readings, reason = Readings(), job.no_probe
    try:
        readings = readings if reason else job.prober.generate(job.checkpoint)
    except (ProbeFailedError, UnreadableError) as error:
        reason = str(error)
    readings.skip([SAMPLE_ANSWERS], reason or "")
    return replace(blank, readings=readings)


def _probe(job: Job, blank: Stage) -> Stage:
    if job.recipe.generates:
        return _answers(job, blank)
    readings, reason = Readings(), job.no_probe
    if not reason:
        try:
            readings = job.prober.run(job.checkpoint, job.recipe.reference, job.recipe.probe_tokens)
            for metric in FAILURES:
                readings.record(metric, 0)
            return replace(blank, readings=readings)
        except UnloadableError as error:
            readings.record("unloadable", 1, evidence=(reason := str(error)))
        except ProbeFailedError as error:
            readings.record("probe_failed", 1, evidence=(reason := str(error)))
        except UnreadableError as error:
            reason = str(error)
    if not readings.values:
        skipped = predicts_text(job.checkpoint.config)
        readings.record("probe_skipped", skipped, evidence=reason.rstrip("."))
    readings.skip((m.name for m in job.recipe.measured_metrics if m.depth is Depth.PROBE), reason)
    return replace(blank, readings=readings, depth=Depth.WEIGHTS)


STAGES: dict[Depth, Callable[[Job, Stage], Stage]] = {
    Depth.SAMPLE: _embeddings,
    Depth.EMBEDDINGS: _embeddings,
    Depth.WEIGHTS: _tensors,
    Depth.PROBE: _probe,
}
