"""TRL's GRPOTrainer on the step benchmark's workload. It samples with transformers, its default."""

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from omnigrpo.core.benchmarks.step_workload import QUESTION, StepWorkload, scattered_reward


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.perf_counter())

    on_step_end = on_train_begin


def time_trl(workload: StepWorkload, out: Path, recompute: bool) -> dict[str, Any]:
    clock = _Clock()
    rows = [
        {"prompt": [{"role": "user", "content": QUESTION}], "image": image} for image in workload.images()
    ]
    trainer = GRPOTrainer(
        model=str(workload.folder),
        reward_funcs=_rewards,
        args=_config(workload, out, recompute),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoProcessor.from_pretrained(workload.folder, do_image_splitting=False),
        callbacks=[clock],
    )
    trainer.train()
    return {
        "seconds": [end - start for start, end in pairwise(clock.marks)],
        "completion_length": trainer.state.log_history[0]["completions/mean_length"],
    }


def _config(workload: StepWorkload, out: Path, recompute: bool) -> Any:
    return GRPOConfig(
        output_dir=str(out),
        max_steps=workload.steps,
        num_generations=workload.group_size,
        per_device_train_batch_size=workload.group_size,
        gradient_accumulation_steps=workload.prompts,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        model_init_kwargs={"dtype": torch.float32},  # the master weights; bf16 is by autocast
        bf16=workload.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=recompute,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def _rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [scattered_reward(turns[-1]["content"]) for turns in completions]
