"""The same update as a trainer built on transformers does it: every completion with its own prompt and image.

It gets its fast kernels, inputs that are already on the device, batches sorted by length, no attention
mask, logits for completions only, and the whole GPU with no optimizer state beside it.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.models.nemotron_h import modeling_nemotron_h

from omnigrpo.core.benchmarks.measuring import GpuMemory, release_memory, seconds_of
from omnigrpo.core.errors import UserError
from omnigrpo.core.groups import Group
from omnigrpo.core.models.family import Family
from omnigrpo.core.models.random_models import random_tensors

_PADDING = -100
_PROBE_COMPLETIONS = 8  # a micro-batch is judged on at least this many


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]
    labels: Tensor
    advantages: Tensor


@dataclass(frozen=True)
class Trial:
    micro_batch: int
    tokens: int
    seconds_per_completion: float
    activation_gib: float


class TransformersPeer:
    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        self.device = device
        self.model = family.load_reference(
            None,
            dtype,
            state_dict=dict(random_tensors(family, device=str(device))),
            device_map=device,
            attn_implementation="sdpa",
        ).train()
        self.model.language_model.set_experts_implementation(
            "grouped_mm" if dtype == torch.bfloat16 else "eager"
        )

    def set_recompute(self, recompute: bool) -> None:
        if recompute:
            self.model.gradient_checkpointing_enable()
        else:
            self.model.gradient_checkpointing_disable()

    def batches(self, groups: Sequence[Group], micro_batch: int) -> list[Batch]:
        """Longest first. A batch of shorter completions takes more of them, up to the same tokens."""
        samples = [(group, index) for group in groups for index in range(len(group.completions))]
        samples.sort(key=_tokens, reverse=True)
        budget, batches = micro_batch * _tokens(samples[0]), []
        while samples:
            size = budget // _tokens(samples[0])
            batches.append(self._batch(samples[:size]))
            samples = samples[size:]
        return batches

    def logits(self, batch: Batch) -> Tensor:
        return self.model(**batch.inputs, logits_to_keep=batch.labels.shape[1], use_cache=False).logits

    def forward_backward(self, batches: Sequence[Batch]) -> None:
        tokens = sum(batch.labels.numel() for batch in batches)
        for batch in batches:
            losses = cross_entropy(self.logits(batch).flatten(0, 1), batch.labels.flatten(), reduction="none")
            ratio = (losses.detach() - losses).exp().view(batch.labels.shape)
            (-(ratio * batch.advantages[:, None]).sum() / tokens).backward()

    def try_micro_batches(self, groups: Sequence[Group]) -> list[Trial]:
        """Doubles the micro-batch until the memory or the completions run out."""
        # mamba_ssm tunes its kernels on the first batch that it sees, which should be a typical one.
        with suppress(torch.OutOfMemoryError):
            self.forward_backward(self.batches(groups, 4)[:1])
        trials: list[Trial] = []
        size = 1
        while size <= sum(len(group.completions) for group in groups):
            try:
                trials.append(self._trial(groups, size))
            except torch.OutOfMemoryError:
                break
            size *= 2
        release_memory()
        if not trials:
            raise UserError("transformers cannot fit one completion on this GPU. Add --set peer=false.")
        return trials

    def _trial(self, groups: Sequence[Group], size: int) -> Trial:
        longest = self.batches(groups, size)[0]
        self.forward_backward([longest])
        repeats, memory = max(1, _PROBE_COMPLETIONS // size), GpuMemory()
        seconds = seconds_of(lambda: self.forward_backward([longest] * repeats))
        return Trial(size, longest.inputs["input_ids"].numel(), seconds / (repeats * size), memory.growth)

    def _batch(self, samples: Sequence[tuple[Group, int]]) -> Batch:
        prompts = [group.prompt for group, _ in samples]
        labels = [torch.tensor(group.completions[index].token_ids) for group, index in samples]
        ids = [
            torch.cat([torch.tensor(p.token_ids), own[:-1]]) for p, own in zip(prompts, labels, strict=True)
        ]
        images = [image.pixels for prompt in prompts for image in prompt.media]
        inputs = {key: torch.cat([image[key] for image in images]) for key in images[0]}
        inputs["input_ids"] = pad_sequence(ids, batch_first=True)
        return Batch(
            {key: tensor.to(self.device) for key, tensor in inputs.items()},
            pad_sequence(labels, batch_first=True, padding_value=_PADDING).to(self.device),
            torch.tensor([index % 2 - 0.5 for _, index in samples], device=self.device),
        )


def _tokens(sample: tuple[Group, int]) -> int:
    group, index = sample
    return len(group.prompt.token_ids) + len(group.completions[index].token_ids) - 1


@contextmanager
def fast_scan(device: torch.device) -> Iterator[None]:
    """Gives transformers mamba_ssm's Triton scan on a GPU; its own scan is many times slower."""
    if device.type != "cuda":
        yield
        return
    kernels = {"mamba2_chunk_scan": _triton_scan()}
    if not find_spec("causal_conv1d"):  # without it, mamba_ssm's fused convolution and scan cannot run
        kernels["mamba2_split_conv1d_scan_combined"] = lambda *_, **__: None
    with patch.multiple(modeling_nemotron_h, **kernels):
        yield


def _triton_scan() -> Any:
    if not (spec := find_spec("mamba_ssm")):
        raise UserError(
            "The peer needs mamba_ssm's scan. Install it with `MAMBA_FORCE_BUILD=TRUE "
            "MAMBA_SKIP_CUDA_BUILD=TRUE pip install --no-deps --no-build-isolation mamba-ssm`, "
            "or add --set peer=false."
        )
    # The package's __init__ imports its compiled extension, which the Triton scan does not need.
    sys.modules.setdefault("mamba_ssm", module_from_spec(spec))
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined
