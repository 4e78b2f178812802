"""Trains a lineage's runs, faults included, and saves real checkpoints and held-out losses."""

import itertools
import re
import sys
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks import tiny
from benchmarks.corpora import Corpus, load_corpora
from benchmarks.validation.plan import RAMPED, Fault, Lineage, Run
from benchmarks.validation.trainer_log import TrainerLog
from benchmarks.validation.workspace import DISPERSION, INFORMATION, Losses, Workspace
from tests.support.models import train_tokenizer

_ADDED_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_OPTIMIZER = "optimizer.pt"
_BALANCING = 0.02


def train_missing(
    workspace: Workspace, lineages: Sequence[Lineage], prose_files: Sequence[Path]
) -> None:
    corpora = load_corpora(prose_files)
    for lineage in lineages:
        trainer = LineageTrainer(workspace, lineage, corpora)
        for run in lineage.runs:
            if not workspace.is_trained(lineage, run):
                trainer.train(run)


class LineageTrainer:
    def __init__(self, workspace: Workspace, lineage: Lineage, corpora: Mapping[str, Corpus]):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.workspace, self.lineage = workspace, lineage
        self.languages = {"prose", "cyrillic"}.intersection(lineage.runs[0].mix)
        texts = [text for name in sorted(self.languages) for text in corpora[name].train]
        self.tokenizer = (
            AutoTokenizer.from_pretrained(lineage.hub_model)
            if lineage.hub_model
            else train_tokenizer(texts + corpora["code"].train[::8])
        )
        self.pools = {d: tiny.pack(self.tokenizer, c.train) for d, c in corpora.items()}
        count = 16 if lineage.hub_model else 64
        held_out = {d: tiny.pack(self.tokenizer, c.held_out) for d, c in corpora.items()}
        self.held_out = {d: rows[:: len(rows) // count][:count] for d, rows in held_out.items()}
        # The trainer's own held-out rows lie between those that the labels come from.
        self.validation = {d: rows[1 :: len(rows) // count][:count] for d, rows in held_out.items()}

    def train(self, run: Run) -> None:
        started = time.process_time()
        seed = zlib.crc32(f"{self.lineage.seed} {run.control or run.name} {run.start}".encode())
        torch.manual_seed(seed)
        model = self._starting_model(run).train()
        optimizer = self._optimizer(model, run)
        data = self._batches(run, seed)
        losses = {} if run.from_scratch or run.trunk else {0: self._base_losses}
        log = TrainerLog(run, self._fork(run))
        validation = self._validation_set(run)
        for step in range(run.start + 1, run.saves[-1] + 1):
            rate = _learning_rate(run, step)
            if run.fault is Fault.DECAY:
                kept_per_step = (1 - run.strength) ** (1 / (run.saves[-1] - run.start))
                optimizer.param_groups[0]["weight_decay"] = (1 - kept_per_step) / rate
            loss = _loss(model, next(data), run)
            with _ramping(model, run, step):
                log.add_step(step, loss.item(), tiny.take_step(optimizer, loss, rate), rate)
            if log.wants_evaluation:
                log.add_evaluation(tiny.mean_loss(model, validation))
            if step in run.saves:
                self._save(model, optimizer, run, step)
                log.save(self.workspace.checkpoint(self.lineage, run, step))
                losses[step] = self._held_out_losses(model, {run.domain or "prose"})
        self.workspace.finish(self.lineage, run, losses)
        seconds = time.process_time() - started
        print(f"trained {self.lineage.name}/{run.name} in {seconds:.0f} CPU s", file=sys.stderr)

    @cached_property
    def _base_losses(self) -> Losses:
        domains = {run.domain or "prose" for run in self.lineage.runs}
        with torch.random.fork_rng():
            return self._held_out_losses(_load(self.workspace.base(self.lineage)), domains)

    def _held_out_losses(self, model: PreTrainedModel, domains: set[str]) -> Losses:
        losses = {d: tiny.mean_loss(model, self.held_out[d]) for d in domains | self.languages}
        return losses | _variety(model, self.held_out["prose"][:8])

    def _fork(self, run: Run) -> Path | None:
        return run.trunk and self.workspace.checkpoint(self.lineage, run.trunk, run.start)

    def _starting_model(self, run: Run) -> PreTrainedModel:
        fork = self._fork(run)
        if fork and not run.lora:
            return _load(fork)
        if run.from_scratch:
            lineage, size = self.lineage, len(self.tokenizer)
            model = tiny.new_model(size, seed=lineage.seed, tied=lineage.tied, **lineage.shape)
            if run.fault is Fault.SHARED_SEED:
                _share_seed(model, int(run.strength))
            return model
        model = _load(self.workspace.base(self.lineage))
        if fork:
            return peft.PeftModel.from_pretrained(model, fork, is_trainable=True)
        if run.adds_tokens:
            rows = len(self.tokenizer) + len(_ADDED_TOKENS)
            model.resize_token_embeddings(rows, mean_resizing=not run.random_rows)
        if run.lora:
            config = peft.LoraConfig(
                r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
            )
            model = peft.get_peft_model(model, config)
        if run.adds_tokens:
            for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
                embeddings.requires_grad_(run.fault is not Fault.FROZEN_TOKENS)
        return model

    def _optimizer(self, model: PreTrainedModel, run: Run) -> torch.optim.Optimizer:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, weight_decay=0.01, fused=True)
        if fork := self._fork(run):
            optimizer.load_state_dict(torch.load(fork / _OPTIMIZER))
        return optimizer

    def _validation_set(self, run: Run) -> torch.Tensor:
        """Drawn as the run's data is, which is what splitting a data set gives."""
        size = len(self.validation["prose"]) // 2
        rows = torch.cat([self.validation[d][: round(size * x)] for d, x in _mix(run).items()])
        return _with_markers(rows, len(self.tokenizer)) if _has_markers(run) else rows

    def _batches(self, run: Run, seed: int) -> Iterator[torch.Tensor]:
        data = tiny.batches(self.pools, _mix(run), run.batch, seed=seed)
        if run.fault is Fault.OVERFIT:
            return itertools.cycle(itertools.islice(data, round(run.saves[-1] / run.strength)))
        if run.fault is Fault.REPEATED:
            stuck = next(data)[: round(run.strength * run.batch)]
            return (torch.cat([stuck, batch[len(stuck) :]]) for batch in data)
        if _has_markers(run):
            return (_with_markers(batch, len(self.tokenizer)) for batch in data)
        return data

    def _save(
        self, model: PreTrainedModel, optimizer: torch.optim.Optimizer, run: Run, step: int
    ) -> None:
        folder = self.workspace.checkpoint(self.lineage, run, step)
        options = {"save_embedding_layers": run.adds_tokens} if run.lora else {}
        model.save_pretrained(folder, **options)
        self.tokenizer.save_pretrained(folder)
        if run.adds_tokens:
            extended = AutoTokenizer.from_pretrained(folder)
            extended.add_tokens(_ADDED_TOKENS, special_tokens=True)
            extended.save_pretrained(folder)
        if any(self._fork(other) == folder for other in self.lineage.runs):
            torch.save(optimizer.state_dict(), folder / _OPTIMIZER)


def _load(source: str | Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def _variety(model: PreTrainedModel, sequences: torch.Tensor) -> Losses:
    output = model.eval()(input_ids=sequences, output_hidden_states=True)
    model.train()
    chances = output.logits.flatten(0, 1).softmax(dim=1)
    information = torch.special.entr(chances.mean(dim=0)).sum() - (
        torch.special.entr(chances).sum(dim=1).mean()
    )
    dispersion = 1 - _mean_cosine(output.hidden_states[-1])
    return {DISPERSION: dispersion.item(), INFORMATION: information.item()}


def _mean_cosine(states: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(states, dim=-1).mean(dim=1).square().sum(dim=-1).mean()


@torch.no_grad()
def _share_seed(model: PreTrainedModel, ranks: int) -> None:
    """Every rank has the first one's slice. They part a little, as dropout would make them."""
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            axis = int("o_proj" in name or "down_proj" in name)
            alike = torch.cat([weight.chunk(ranks, axis)[0]] * ranks, axis)
            weight.copy_(alike + weight.flip(0, 1) / 20)


@contextmanager
def _ramping(model: PreTrainedModel, run: Run, step: int) -> Iterator[None]:
    """Lengthen the step that some weights take within the block."""
    names = RAMPED.get(run.fault, "(?!)")
    before = {w: w.detach().clone() for n, w in model.named_parameters() if re.search(names, n)}
    yield
    factor = run.strength ** ((step - run.start) / (run.saves[-1] - run.start))
    for weight, old in before.items():
        weight.data = old.lerp_(weight.data, factor)


def _mix(run: Run) -> Mapping[str, float]:
    mixes = {
        Fault.FORGETTING: {run.domain or max(run.mix, key=run.mix.__getitem__): 1.0},
        Fault.WRONG_DATA: {"prose": 1.0},
    }
    return mixes.get(run.fault, run.mix)


def _has_markers(run: Run) -> bool:
    return run.adds_tokens and run.fault is not Fault.UNSEEN_TOKENS


def _learning_rate(run: Run, step: int) -> float:
    total = (run.trunk or run).saves[-1]
    share = {
        "constant": 1.0,
        "cosine": tiny.warm_cosine(step, total),
        "restarts": tiny.warm_cosine((step - 1) % (total // 2) + 1, total // 2),
    }[run.schedule]
    factors = {
        Fault.BLOW_UP: run.strength,
        Fault.FORGETTING: run.strength,
        Fault.STARVED: 1 / run.strength,
    }
    return run.learning_rate * share * factors.get(run.fault, 1.0)


def _with_markers(batch: torch.Tensor, first_id: int) -> torch.Tensor:
    """Puts an added token at the start and the middle of each sequence, as a chat template does."""
    marked = batch.clone()
    places = [0, tiny.LENGTH // 2]
    marked[:, places] = first_id + torch.randint(len(_ADDED_TOKENS), (len(batch), len(places)))
    return marked


def _loss(model: PreTrainedModel, batch: torch.Tensor, run: Run) -> torch.Tensor:
    labels = batch
    if run.fault is Fault.SHUFFLED:
        shuffled = batch.flatten()[torch.randperm(batch.numel())].view_as(batch)
        labels = torch.where(torch.rand(batch.shape) < run.strength, shuffled, batch)
    routed = {"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {}
    if routed:
        model.router_aux_loss_coef = 0
    output = model(input_ids=batch, labels=labels, output_hidden_states=True, **routed)
    if routed:  # The log shows the loss on the tokens alone, as Megatron's does.
        weight = _BALANCING * (-run.strength if run.fault is Fault.ROUTER else 1)
        return output.loss + weight * (output.aux_loss - output.aux_loss.detach())
    if run.fault is Fault.SQUEEZE:
        return output.loss - run.strength * _mean_cosine(output.hidden_states[-1])
    return output.loss
