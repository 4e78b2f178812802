"""Fine-tunes a model with transformers' Trainer, at a rate that becomes too high."""

from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from screener.core.errors import NotFoundError

LEARNING_RATE, MISTAKE = 1e-5, 30
"""After ``GOOD_STEPS``, the learning rate is multiplied by ``MISTAKE``."""
SAVE_EVERY, GOOD_STEPS, STEPS = 4, 8, 24
# So few rows are soon learnt by heart, which keeps the training loss falling whatever else breaks.
_ROWS, _BATCH, _LENGTH = 8, 2, 48


def tune(model_name: str, base: Path, run: Path, on_save: Callable[[Path], bool]) -> None:
    """Saves the model as ``base``, then trains until ``on_save`` returns False."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("Loading it. The first time, a model on the Hub is downloaded.", flush=True)
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            model_name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise NotFoundError(
            f"Cannot load {model_name}: {str(error).splitlines()[0]} "
            "Check the network, or pass --model with a small model's folder."
        ) from error
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)

    # Python's own manual is on every machine, and is not among the text that screener probes with.
    ids = tokenizer(" ".join(topics["execmodel"].split()))["input_ids"]
    rows = torch.tensor(ids[: _ROWS * _LENGTH]).view(_ROWS, _LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = LambdaLR(optimizer, lambda done: 1 if done < GOOD_STEPS else MISTAKE)
    arguments = TrainingArguments(
        str(run),
        max_steps=STEPS,
        per_device_train_batch_size=_BATCH,
        logging_steps=SAVE_EVERY,
        save_steps=SAVE_EVERY,
        save_only_model=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=transformers.default_data_collator,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        processing_class=tokenizer,
        optimizers=(optimizer, schedule),
        callbacks=[_Narrator(run, on_save)],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


class _Narrator(TrainerCallback):
    def __init__(self, run: Path, on_save: Callable[[Path], bool]) -> None:
        self._run, self._on_save = run, on_save

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        logged, folder = state.log_history[-1], self._run / f"checkpoint-{state.global_step}"
        figures = f"learning rate {logged['learning_rate']:.0e}, training loss {logged['loss']:.2f}"
        print(f"\nStep {state.global_step}: {figures}. Saved {folder}.", flush=True)
        control.should_training_stop |= not self._on_save(folder)
