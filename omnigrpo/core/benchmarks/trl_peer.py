"""Runs TRL's GRPOTrainer on the step benchmark's workload. It samples with transformers or vLLM."""

import time
from functools import wraps
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from omnigrpo.core.benchmarks.peer_kernels import fast_kernels
from omnigrpo.core.benchmarks.step_workload import QUESTION, StepWorkload, scattered_reward
from omnigrpo.core.devices import compute_device


def adapt_omni(model: Any, processor: Any, grid: Tensor) -> None:
    """Adapt Omni to TRL's trainer. Every image must have this grid of patches."""
    _stack_images(model, processor, grid)
    _offer_backbone(model)


def _stack_images(model: Any, processor: Any, grid: Tensor) -> None:
    """Stack equally sized images, because TRL cannot split packed patches into micro-batches."""
    process, encode = type(processor).__call__, model.get_image_features

    def stacked(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = process(self, *args, **kwargs)
        if "image_grid_hw" in inputs:
            images = len(inputs.pop("image_grid_hw"))
            inputs["pixel_values"] = inputs["pixel_values"].reshape(images, int(grid.prod()), -1)
        return inputs

    @wraps(encode)
    def unstacked(pixel_values: Tensor, image_grid_hw: None = None, **kwargs: Any) -> Any:
        grids = grid.expand(len(pixel_values), 2).to(model.device)
        return encode(pixel_values.flatten(0, 1), grids, **kwargs)

    type(processor).__call__, model.get_image_features = stacked, unstacked


def _offer_backbone(model: Any) -> None:
    """Give Omni the headless backbone that TRL expects, because TRL applies the head itself."""
    language = model.language_model

    def backbone(*args: Any, **kwargs: Any) -> Any:
        outputs: list[Any] = []
        with language.model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            type(model).forward(model, *args, logits_to_keep=1, **kwargs)
        return outputs[0]

    vars(backbone)["get_image_features"] = model.get_image_features  # `generate` looks for it there
    model.headless, model.base_model_prefix = backbone, "headless"
    model.get_output_embeddings = language.get_output_embeddings


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.perf_counter())

    on_step_end = on_train_begin


def time_trl(
    workload: StepWorkload, out: Path, recompute: bool, micro_batch: int, vllm: bool
) -> dict[str, Any]:
    clock = _Clock()
    rows = [
        {"prompt": [{"role": "user", "content": QUESTION}], "image": image} for image in workload.images()
    ]
    model, processor = _load(workload)
    trainer = GRPOTrainer(
        model=model,
        reward_funcs=_rewards,
        args=_config(workload, out, recompute, micro_batch, vllm),
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
        callbacks=[clock],
    )
    with fast_kernels(workload.processor().family, compute_device()):
        trainer.train()
    return {
        "seconds": [end - start for start, end in pairwise(clock.marks)],
        "completion_length": trainer.state.log_history[0]["completions/mean_length"],
    }


def _load(workload: StepWorkload) -> tuple[Any, Any]:
    """Load the model with fp32 weights like our masters, or bf16 where grouped expert matmuls need it."""
    ours, device = workload.processor(), compute_device()
    grouped = ours.family.language.has_experts and workload.precision == "bf16"
    model = ours.family.load_reference(
        workload.folder, torch.bfloat16 if grouped else torch.float32, device_map=device
    )
    if grouped:
        getattr(model, "language_model", model).set_experts_implementation("grouped_mm")
    processor = AutoProcessor.from_pretrained(workload.folder, do_image_splitting=False)
    if (grid := ours.encode(workload.examples()[0]).media[0].pixels.get("image_grid_hw")) is not None:
        adapt_omni(model, processor, grid)
    return model, processor


def _config(workload: StepWorkload, out: Path, recompute: bool, micro_batch: int, vllm: bool) -> Any:
    banned = list(workload.processor().banned_token_ids)
    sampling: dict[str, Any] = {"min_new_tokens": workload.new_tokens, "suppress_tokens": banned}
    if vllm:
        sampling = {"ignore_eos": True, "logit_bias": dict.fromkeys(banned, -100)}
    return GRPOConfig(
        output_dir=str(out),
        max_steps=workload.steps,
        num_generations=workload.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.group_size // micro_batch,
        max_completion_length=workload.new_tokens,
        generation_kwargs=sampling,
        use_vllm=vllm,
        vllm_mode="colocate",
        vllm_max_model_length=workload.processor().context,
        vllm_importance_sampling_correction=False,  # it takes another forward pass, and our recipe has none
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
