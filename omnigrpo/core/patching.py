"""Patches other libraries in memory, and hides their warnings that users cannot act on."""

import logging
import warnings
from typing import Any

_WARNINGS = (
    "Transformer Engine and Apex are not installed",
    "Apex is not installed",
    r"\w+ was called without `pg_collection`",
    "MimoModelConfig is experimental",
    "absl.logging is not installed",
    r"`torch\.distributed\.\w+` is deprecated",
)
_LOG_LINES = {
    "megatron.core.distributed.distributed_data_parallel": "full_param_layout not provided",
    "megatron.core.tensor_parallel.random": "CPU RNG state changed",
    # This warning is about Idefics3's default config, not the model's.
    "transformers.configuration_utils": "got 128002",
}


def replace_attribute(owner: Any, name: str, value: Any) -> None:
    """Replace an attribute, and fail if the library no longer has it, so that no patch is silently lost."""
    if not hasattr(owner, name):
        raise AttributeError(f"{owner!r} has no {name} to patch; install the versions in uv.lock")
    setattr(owner, name, value)


def hide_known_notices() -> None:
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message)
    for logger, text in _LOG_LINES.items():
        logging.getLogger(logger).addFilter(lambda record, text=text: text not in record.getMessage())  # type: ignore[misc]
