"""Samples and trains with transformers, which repeats the prompt and image for each completion.

The peer gets its fast kernels, inputs that are already on the device, batches sorted by length, no attention
mask, logits for completions only, and the whole GPU with no optimizer state beside it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from omnigrpo.core.benchmarks.measuring import GpuMemory, release_memory, seconds_of
from omnigrpo.core.checkpoints.random_models import random_tensors
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.reference import model_inputs, with_token_ids
from omnigrpo.core.groups import Completion, Group, Prompt

_PADDING = -100
_PROBE_COMPLETIONS = 8  # a micro-batch is judged on at least this many


@dataclass(frozen=True)
class PeerBatch:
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
    def __init__(
        self,
        family: Family,
        device: torch.device,
        dtype: torch.dtype = torch.bfloat16,
        attention: str | None = None,
    ) -> None:
        """Without an `attention`, transformers takes SDPA, or its eager code for a model that has sinks."""
        self.device = device
        self.model = family.load_reference(
            None,
            dtype,
            state_dict=dict(random_tensors(family, device=str(device))),
            device_map=device,
            attn_implementation=attention,
        ).train()
        if family.language.has_experts:
            language = getattr(self.model, "language_model", self.model)
            language.set_experts_implementation("grouped_mm" if dtype == torch.bfloat16 else "eager")

    def set_recompute(self, recompute: bool) -> None:
        if recompute:
            self.model.gradient_checkpointing_enable()
        else:
            self.model.gradient_checkpointing_disable()

    def batches(self, groups: Sequence[Group], micro_batch: int) -> list[PeerBatch]:
        """Batch the completions, longest first. Shorter ones go more to a batch, up to the same tokens."""
        samples = [(group, index) for group in groups for index in range(len(group.completions))]
        samples.sort(key=_tokens, reverse=True)
        budget, batches = micro_batch * _tokens(samples[0]), []
        while samples:
            size = budget // _tokens(samples[0])
            batches.append(self._batch(samples[:size]))
            samples = samples[size:]
        return batches

    def logits(self, batch: PeerBatch) -> Tensor:
        return self.model(**batch.inputs, logits_to_keep=batch.labels.shape[1], use_cache=False).logits

    def generate(self, groups: Sequence[Group], banned: Sequence[int], with_logprobs: bool) -> list[Group]:
        """Sample as many completions as `groups` have, equally long, in one batch with no stop token."""
        size, tokens = len(groups[0].completions), len(groups[0].completions[0].token_ids)
        torch.manual_seed(0)  # `generate` takes no generator
        output = self.model.generate(
            **self._inputs([group.prompt for group in groups for _ in range(size)]),
            max_new_tokens=tokens,
            do_sample=True,
            top_k=0,
            eos_token_id=[],
            suppress_tokens=list(banned),
            output_logits=with_logprobs,
            return_dict_in_generate=True,
        )
        ids = output.sequences[:, -tokens:]
        logprobs = ids.new_zeros(len(ids), 0)
        if with_logprobs:
            logprobs = -torch.stack(list(map(_losses, output.logits, ids.T)), dim=1)
        pairs = zip(ids.tolist(), logprobs.tolist(), strict=True)
        by_group = batched((Completion(tuple(own), tuple(values), "length") for own, values in pairs), size)
        return [Group(group.prompt, own) for group, own in zip(groups, by_group, strict=True)]

    def logprobs(self, groups: Sequence[Group], micro_batch: int = _PROBE_COMPLETIONS) -> Tensor:
        """Return the logprobs of equally long completions, as [completions, tokens]."""
        losses = [
            _losses(self.logits(batch).flatten(0, 1).float(), batch.labels.flatten()).view_as(batch.labels)
            for batch in self.batches(groups, micro_batch)
        ]
        return -torch.cat(losses).cpu()

    def forward_backward(self, batches: Sequence[PeerBatch]) -> None:
        tokens = sum(batch.labels.numel() for batch in batches)
        for batch in batches:
            losses = _losses(self.logits(batch).flatten(0, 1), batch.labels.flatten())
            ratio = (losses.detach() - losses).exp().view(batch.labels.shape)
            (-(ratio * batch.advantages[:, None]).sum() / tokens).backward()

    def try_micro_batches(self, groups: Sequence[Group]) -> list[Trial]:
        """Time doubling micro-batch sizes, until the memory or the completions run out."""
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

    def _batch(self, samples: Sequence[tuple[Group, int]]) -> PeerBatch:
        prompts = [group.prompt for group, _ in samples]
        labels = [torch.tensor(group.completions[index].token_ids) for group, index in samples]
        ids = [
            torch.cat([torch.tensor(p.token_ids), own[:-1]]) for p, own in zip(prompts, labels, strict=True)
        ]
        return PeerBatch(
            with_token_ids(self._inputs(prompts), pad_sequence(ids, batch_first=True), self.model),
            pad_sequence(labels, batch_first=True, padding_value=_PADDING).to(self.device),
            torch.tensor([index % 2 - 0.5 for _, index in samples], device=self.device),
        )

    def _inputs(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        own = {prompt: model_inputs(prompt, self.model) for prompt in set(prompts)}
        return {key: torch.cat([own[prompt][key] for prompt in prompts]) for key in own[prompts[0]]}


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, labels, reduction="none")


def _tokens(sample: tuple[Group, int]) -> int:
    group, index = sample
    return len(group.prompt.token_ids) + len(group.completions[index].token_ids) - 1
