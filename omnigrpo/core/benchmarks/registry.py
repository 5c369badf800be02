"""The benchmarks by name. Each is a module here whose `run` takes typed options and returns JSON values."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from pydantic import TypeAdapter, ValidationError

from omnigrpo.core.errors import UserError

BENCHMARKS = {
    "update": "forward, backward and optimizer step of the trainer, beside transformers",
    "accuracy": "logprob error against fp32, beside transformers in bf16",
    "tmpe": "the logprob gap between a low precision and bf16",
    "memory": "bytes per parameter and losses of each optimizer state, and what offloading frees",
    "kernels": "our norm and logprob kernels, beside Liger's",
    "generate": "sampling with the Megatron engine, beside transformers' generate",
    "rollouts": "sampling ragged completions with the Megatron engine in bf16 and FP8, beside vLLM",
    "driver": "the hosts' work that the GPUs wait for, in a step of MMPR's size",
    "step": "a whole GRPO step, beside TRL",
    "lora": "whole GRPO steps with LoRA on the 30B Omni, with and without router replay, beside `plan`",
    "merge": "how far a LoRA model's logprobs move when its adapters are merged into bf16",
    "convert": "the memory that converting a large checkpoint takes",
    "prepare": "the speed of preparing data",
    "grade": "grading a step's responses with a reward that waits, and with `math` on each number of cores",
}


def run_benchmark(name: str, options: Mapping[str, str]) -> dict[str, Any]:
    if name not in BENCHMARKS:
        raise UserError(f"There is no benchmark named {name!r}. Choose one of {', '.join(BENCHMARKS)}.")
    run = import_module(f"omnigrpo.core.benchmarks.{name}").run
    parameters = inspect.signature(run, eval_str=True).parameters
    if unknown := sorted(set(options) - set(parameters)):
        raise UserError(
            f"The {name} benchmark has no option {unknown[0]!r}. It takes {', '.join(parameters)}."
        )
    return run(**{key: _parse(parameters[key], text) for key, text in options.items()})


def _parse(parameter: inspect.Parameter, text: str) -> Any:
    try:
        return TypeAdapter(parameter.annotation).validate_python(text)
    except ValidationError as error:
        raise UserError(f"{parameter.name}={text} is not valid. {error.errors()[0]['msg']}.") from None
