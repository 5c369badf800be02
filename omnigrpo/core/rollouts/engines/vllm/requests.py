"""Feeds one stream's groups to vLLM, a request for each sequence, and gathers their completions.

A pause takes the unfinished requests out of vLLM, whose cache a refit or sleep would end. Each goes back in
with its tokens so far as part of its prompt, which vLLM then computes again under the new weights.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Completion, PerToken, Prompt
from omnigrpo.core.rollouts.engine import Completions, Request, Sampling
from omnigrpo.core.rollouts.stream import round_steps
from omnigrpo.core.seeds import derive_seed

_QUEUED_STEPS = 2  # that async scheduling may have begun
# Sequences go in when one slot in so many is free. vLLM would admit one for each that ends, and a step with
# a prefill has no whole CUDA graph.
_TOP_UP_SHARE = 16
_request_ids = count()


@dataclass
class _Sequence:
    token_ids: PerToken = field(default_factory=lambda: PerToken("i"))
    logprobs: PerToken = field(default_factory=lambda: PerToken("f"))
    versions: PerToken = field(default_factory=lambda: PerToken("i"))
    last_output: Any = None  # vLLM's, once it has finished

    def extend(self, token_ids: Sequence[int], logprobs: Any, version: int) -> int:
        """Take tokens with their `FlatLogprobs`, which hold the sampled token's alone."""
        assert logprobs.token_ids == list(token_ids)
        self.token_ids.extend(token_ids)
        self.logprobs.extend(logprobs.logprobs)
        self.versions.extend([version] * len(token_ids))
        return len(token_ids)


@dataclass
class _Group:
    request: Request
    sequences: list[_Sequence]
    rendered: Any = None  # the prompt with its images processed, which is done once for all its requests


class VllmRequests:
    def __init__(self, llm: Any, processor: Processor, sampling: Sampling) -> None:
        self._llm, self._processor, self._sampling = llm, processor, sampling
        self._groups: dict[int, _Group] = {}
        self._outside: deque[tuple[int, int]] = deque()  # new or paused sequences, by key and index
        self._inside: dict[str, tuple[int, _Sequence]] = {}  # by request id
        self._version = self._sampled = 0
        self.capacity: int = llm.llm_engine.vllm_config.scheduler_config.max_num_seqs

    @property
    def unfinished(self) -> int:
        return len(self._inside) + len(self._outside)

    def run(self, requests: Mapping[int, Request], version: int) -> Completions:
        """Take one round, and return the groups that finished in it."""
        self._version, finished = version, {}
        for key, request in requests.items():
            self._groups[key] = _Group(request, [_Sequence() for _ in range(self._sampling.samples)])
        self._outside = deque(sorted([*self._outside, *self._unfinished_of(requests)]))
        for _ in range(round_steps(self._sampling)):
            if (free := self.capacity - len(self._inside)) >= self.capacity / _TOP_UP_SHARE:
                for _ in range(min(free, len(self._outside))):
                    self._submit(*self._outside.popleft())
            for output in self._llm.llm_engine.step() if self._inside else ():
                (key, sequence), (sample,) = self._inside.pop(output.request_id), output.outputs
                self._sampled += sequence.extend(sample.token_ids, sample.logprobs, version)
                sequence.last_output = sample
                if all(it.last_output for it in self._groups[key].sequences):
                    finished[key] = self._completions(self._groups.pop(key))
        return finished

    def pause(self) -> int:
        """Take the unfinished requests out, and return the tokens sampled since the last pause."""
        engine = self._llm.llm_engine
        for state in list(engine.output_processor.request_states.values()):
            _, sequence = self._inside.pop(state.external_req_id)
            so_far = state.detokenizer.output_token_ids, state.logprobs_processor.logprobs
            self._sampled += sequence.extend(*so_far, self._version)
            engine.abort_request([state.external_req_id])  # one by one, in the same order on every rank
        for _ in range(_QUEUED_STEPS if self._groups else 0):
            engine.step()
        self._outside, sampled, self._sampled = deque(self._unfinished_of(self._groups)), self._sampled, 0
        return sampled

    def _unfinished_of(self, keys: Iterable[int]) -> list[tuple[int, int]]:
        return [
            (key, index)
            for key in keys
            for index, sequence in enumerate(self._groups[key].sequences)
            if not sequence.last_output
        ]

    def _submit(self, key: int, index: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        group, sampling, processor = self._groups[key], self._sampling, self._processor
        request, sequence = group.request, group.sequences[index]
        group.rendered = group.rendered or self._render(request.prompt)
        seed, done = request.seed + index, len(sequence.token_ids)
        parameters = SamplingParams(
            seed=derive_seed(seed, done) if done else seed,  # or it would repeat its first random numbers
            max_tokens=(request.max_new_tokens or 0) - done,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            # `bad_words` would be tokenised again for every request.
            _bad_words_token_ids=[[token] for token in processor.banned_token_ids],
            ignore_eos=True,  # the processor's stop tokens are the only ones
            stop_token_ids=[] if sampling.ignore_stop else list(processor.stop_token_ids),
            logprobs=0,
            flat_logprobs=True,  # else each token costs a dict and an object
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = group.rendered | {"prompt_token_ids": [*request.prompt.token_ids, *sequence.token_ids]}
        self._llm.llm_engine.add_request(name := str(next(_request_ids)), prompt, parameters)
        self._inside[name] = key, sequence

    def _render(self, prompt: Prompt) -> Any:
        given: dict[str, Any] = {"prompt_token_ids": list(prompt.token_ids)}
        if prompt.media:  # one placeholder per image: vLLM expands them itself, and would expand ours again
            images = {"image": [media.image for media in prompt.media]}
            given = {"prompt_token_ids": self._processor.tokenize(prompt.text), "multi_modal_data": images}
        (rendered,) = self._llm.renderer.render_cmpl([given])
        if tuple(found := rendered["prompt_token_ids"]) != prompt.token_ids:
            raise UserError(
                f"vLLM made {len(found)} tokens of prompt {prompt.id}, unlike the trainer's "
                f"{len(prompt.token_ids)}. vLLM shrinks images that nearly fill the context: "
                "raise model.context, or use smaller images."
            )
        return rendered

    def _completions(self, group: _Group) -> tuple[Completion, ...]:
        shared, routes = len(group.request.prompt.token_ids) - 1, self._routes(group)
        # The trainer runs the prompt once, so the first sample's routes for it serve all.
        of_prompt = routes[0][:shared] if routes else None
        return tuple(
            Completion(
                it.token_ids,
                it.logprobs,
                "length" if it.last_output.finish_reason == "length" else "stop",
                policy_versions=it.versions,
                routed_experts=routes[index][shared:] if routes else None,
                prompt_experts=of_prompt,
            )
            for index, it in enumerate(group.sequences)
        )

    def _routes(self, group: _Group) -> list[Any]:
        """Return each sequence's experts. vLLM gives them for every block, and every token but the last."""
        language = self._processor.family.language
        if not (self._sampling.routed_experts and language.has_experts):
            return []
        routes = [it.last_output.routed_experts for it in group.sequences]
        if any(own is None for own in routes):
            raise UserError("vLLM returned no routed experts. Turn train.router_replay off.")
        blocks = [index // len(language.names.block) for index in language.moe_layers]
        return [own[:, blocks] for own in routes]
