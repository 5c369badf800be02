"""What every engine must do, held to the trainer, to transformers and to the other engine."""

from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError
from scipy.stats import binomtest
from transformers import TopKLogitsWarper, TopPLogitsWarper

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engine import RefitError, Request, Sampling
from omnigrpo.core.training.checkpoint_trainer import start_trainer
from omnigrpo.core.training.packing import GroupChunk
from tests.support.engines import refit_engine, refitted, unchanged_engine
from tests.support.models import (
    OMNI,
    SMOLVLM,
    converted,
    image_file,
    model_settings,
    processor,
    reference_model,
)
from tests.support.rollouts import SAMPLING, assert_same_samples, matching_trainer, requests, rollouts, tmpe


@pytest.fixture(params=["vllm", "megatron"])
def kind(request):
    return request.param


def test_an_engine_that_loaded_the_folder_itself_agrees_with_the_trainer(kind):
    assert tmpe(matching_trainer(OMNI), rollouts(unchanged_engine(kind), OMNI)) < 1.001


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        *((OMNI, part) for part in ("tower", "projector", "router", "language_model")),
        (SMOLVLM, "tower"),
    ],
)
def test_a_refit_of_one_part_reaches_prompts_that_the_engine_has_seen_before(kind, name, trained):
    frozen = {"tower", "projector", "router", "language_model"} - {trained}
    trainer = matching_trainer(name, freeze=sorted(frozen), optimizer={"lr": 1e-2})
    engine = refitted(kind, name, trainer)
    assert trainer.train(rollouts(engine, name), 1)["tmpe"] < 1.001
    assert tmpe(trainer, rollouts(engine, name)) > 1.003, "the update must be large enough to show"
    engine.refit(trainer.weights(), 1)
    groups = rollouts(engine, name)
    assert tmpe(trainer, groups) < 1.001
    assert {version for it in groups[0].group.completions for version in it.policy_versions} == {1}


@pytest.mark.parametrize(("logprobs", "filters"), [("processed", {}), ("raw", {"top_p": 0.8, "top_k": 20})])
def test_the_trainer_mirrors_the_samplers_logprobs_at_a_low_temperature(kind, logprobs, filters):
    generation = {"temperature": 0.6, "logprobs": logprobs} | filters
    recipe = Recipe(model=model_settings(OMNI), generation=generation, train={"precision": "fp32"})
    trainer = start_trainer(recipe, converted(OMNI).folder)
    engine = refit_engine(OMNI, "fp32", logprobs, kind)
    engine.refit(trainer.weights(trained_only=False), 0)
    groups = rollouts(engine, OMNI, replace(SAMPLING, temperature=0.6, **filters))
    assert tmpe(trainer, groups) < 1.001
    assert tmpe(matching_trainer(OMNI), groups) > 1.005


def test_filters_with_processed_logprobs_are_refused():
    with pytest.raises(ValidationError, match=r"generation\.logprobs to raw"):
        GenerationSettings(top_p=0.8)


def test_a_policy_that_wants_the_image_token_never_samples_it(kind):
    trainer, family = matching_trainer(OMNI), converted(OMNI).family
    engine = refitted(kind, OMNI, trainer)
    # With any hidden state, one of these two rows of the output layer gets a huge logit.
    head = dict(trainer.weights())[family.names.head].clone()
    image, start = processor(OMNI).banned_token_ids[:2]
    head[image], head[start] = 500 * head[20], -500 * head[20]
    trainer.shards.load_hub_tensors([(family.names.head, head)])
    engine.refit(trainer.weights(), 1)
    groups = rollouts(engine, OMNI)
    sampled = {token for g in groups for completion in g.group.completions for token in completion.token_ids}
    assert image == family.image_token_id and not sampled & {image, start}
    assert trainer.train(groups, 1)["tmpe"] < 1.001


def test_a_tensor_that_has_no_place_fails_the_refit(kind):
    native_name = "multi_modal_projector.linear_1.weight"
    with pytest.raises(RefitError, match=native_name):
        refit_engine(OMNI, kind=kind).refit([(native_name, torch.zeros(128, 256))], 1)


def test_new_tokens_are_capped_by_the_context_left_after_the_image(kind):
    def generate(characters):
        example = Example("long", "<image>" + "x" * characters, "", (image_file(64, 64),))
        prompt = processor(OMNI).encode(example)
        (group,) = unchanged_engine(kind).generate([Request(prompt, 0)], Sampling(2, 100, ignore_stop=True))
        return [(len(prompt.token_ids) + len(c.token_ids), c.finish_reason) for c in group.completions]

    assert generate(470) == [(512, "length")] * 2
    with pytest.raises(UserError, match=r"Raise model\.context"):
        generate(500)


def test_a_seed_gives_the_same_group_in_any_batch_and_its_completions_differ(kind):
    # Too long for one pass together, so that some prompts are computed in two.
    prompt = processor(OMNI).encode(Example("long", "<image>" + "x" * 300, "", (image_file(64, 64),)))
    batch = [Request(prompt, seed) for seed in (0, 1000, 2000)]
    together = unchanged_engine(kind).generate(batch, SAMPLING)
    alone = [unchanged_engine(kind).generate([request], SAMPLING)[0] for request in batch]
    sampled = [[c.token_ids for group in groups for c in group.completions] for groups in (together, alone)]
    assert sampled[0] == sampled[1] and len(set(sampled[0])) == 9


def test_sample_i_is_seeded_as_the_first_of_seed_plus_i(kind):
    prompt = requests(OMNI)[0].prompt
    first, later = unchanged_engine(kind).generate([Request(prompt, 5), Request(prompt, 7)], SAMPLING)
    assert first.completions[2].token_ids == later.completions[0].token_ids


def test_a_paused_stream_goes_on_where_it_was_and_each_token_keeps_its_version(kind):
    trainer, greedy = matching_trainer(OMNI), Sampling(2, 24, temperature=0, ignore_stop=True)
    engine = refitted(kind, OMNI, trainer)
    unbroken, stream, found = engine.generate(requests(OMNI), greedy), engine.stream(greedy), {}
    for key, request in enumerate(requests(OMNI)):
        stream.add(key, request)
    for version in range(1, 30):
        if len(found := found | stream.advance()) == len(unbroken):
            break
        stream.pause()
        engine.refit(trainer.weights(), version)
        engine.generate(requests(OMNI)[:1], SAMPLING)  # as validation would
    stream.pause()
    assert_same_samples([found[key] for key in sorted(found)], unbroken)
    for completion in (it for group in found.values() for it in group.completions):
        assert list(completion.policy_versions) == sorted(completion.policy_versions)
        assert len(set(completion.policy_versions)) > 4 and completion.policy_versions[0] == 0


def test_tokens_after_a_refit_are_the_new_weights_and_those_before_keep_their_logprobs(kind):
    trainer, sampling = matching_trainer(OMNI), Sampling(3, 24, ignore_stop=True)
    engine, family = refitted(kind, OMNI, trainer), converted(OMNI).family
    stream, found = engine.stream(sampling), {}
    stream.add(0, requests(OMNI)[0])
    assert not stream.advance()
    stream.pause()
    head = dict(trainer.weights())[family.names.head].flip(0)  # it changes no key, value or state
    old = matching_trainer(OMNI)
    trainer.shards.load_hub_tensors([(family.names.head, head)])
    engine.refit(trainer.weights(), 1)
    while not found:
        found = stream.advance()
    stream.pause()
    (row,) = trainer.batch_builder.packer.pack([GroupChunk.whole(found[0])])[0]
    versions = torch.tensor([version for it in found[0].completions for version in it.policy_versions])
    by_version = torch.stack([own.logprobs([row])[0] for own in (old, trainer)])
    assert {*versions.tolist()} == {0, 1} and (by_version[0] - by_version[1]).abs().mean() > 0.5
    torch.testing.assert_close(
        by_version.gather(0, versions[None])[0], row.targets.sampler_logprobs, atol=1e-3, rtol=0
    )


def test_a_completion_ends_with_its_first_stop_token(kind):
    stop = set(processor(OMNI).stop_token_ids)
    (group,) = unchanged_engine(kind).generate(requests(OMNI)[:1], Sampling(24, 60, temperature=2))
    assert {completion.finish_reason for completion in group.completions} == {"stop", "length"}
    for completion in group.completions:
        *body, last = completion.token_ids
        assert not stop & set(body) and len(completion.logprobs) == len(completion.token_ids)
        assert last in stop if completion.finish_reason == "stop" else len(body) == 59


@pytest.mark.parametrize("filters", [{}, {"top_k": 6}, {"top_p": 0.5}, {"top_k": 12, "top_p": 0.6}], ids=str)
def test_tokens_are_drawn_as_often_as_transformers_distribution_says(kind, filters):
    request, temperature = requests(OMNI)[1], 1.5
    with torch.no_grad():
        logits = reference_model(OMNI)(input_ids=torch.tensor([request.prompt.token_ids])).logits[:, -1]
    logits[:, list(processor(OMNI).banned_token_ids)] = -torch.inf
    logits = TopKLogitsWarper(filters.get("top_k", logits.shape[1]))(None, logits / temperature)
    expected = TopPLogitsWarper(filters.get("top_p", 1.0))(None, logits)[0].softmax(-1)

    batch = [replace(request, seed=1000 * n) for n in range(10)]
    groups = unchanged_engine(kind).generate(batch, Sampling(30, 1, temperature, **filters))
    drawn = torch.tensor([c.token_ids[0] for group in groups for c in group.completions])
    assert (expected[drawn] > 0).all()
    common = expected * len(drawn) >= 5
    counts = drawn.bincount(minlength=len(expected))[common]
    assert len(counts) > 1
    for count, share in zip(counts.tolist(), expected[common].tolist(), strict=True):
        assert binomtest(count, len(drawn), share).pvalue > 1e-4


def test_both_engines_give_the_same_greedy_tokens_and_logprobs():
    greedy = Sampling(1, 12, temperature=0)
    by_engine = [unchanged_engine(kind).generate(requests(OMNI), greedy) for kind in ("vllm", "megatron")]
    for (theirs,), (ours,) in zip(*([group.completions for group in own] for own in by_engine), strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-5)  # pixels in bf16 would give 2e-4
