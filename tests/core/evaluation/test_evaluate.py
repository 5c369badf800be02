import json

import pytest
from pydantic import ValidationError

from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.compare import compare
from omnigrpo.core.evaluation.evaluate import evaluate
from omnigrpo.core.evaluation.pages import comparison_page, evaluation_page
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.example import Example
from omnigrpo.core.groups import Completion, Group
from omnigrpo.core.recipes.generation import EvaluateSettings
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.engine import Request, Sampling
from tests.support import data
from tests.support.models import OMNI, image_file, processor

RIGHT, WRONG, UNTAGGED, RAMBLING = (
    "<answer>1</answer>",
    "<answer>2</answer>",
    "1",
    "<script>and so on, and so on",
)


class Recital:
    """An engine that says what it is told to, so that every figure is known in advance."""

    def __init__(self, lines):
        self.lines, self.batches = lines, []

    def generate(self, requests, sampling):
        self.batches.append(len(requests))
        return [Group(it.prompt, tuple(map(self._say, self.lines[it.prompt.id]))) for it in requests]

    def _say(self, text):
        return Completion(tuple(processor(OMNI).tokenize(text)), (), "length" if text == RAMBLING else "stop")


def examples(name, count):
    """Two questions an image."""
    return [
        Example(
            f"{name}{n}",
            "<image>How many?",
            "1",
            (image_file(32, 32, n // 2),),
            "exist" if n % 2 else "count",
        )
        for n in range(count)
    ]


def recite(responses, **settings):
    sets = {name: examples(name, len(rows)) for name, rows in responses.items()}
    lines = {
        f"{name}{n}": row if isinstance(row, list) else [row]
        for name, rows in responses.items()
        for n, row in enumerate(rows)
    }
    grader = Grader(RewardSettings(weights={"format": 0.5, "exact": 0.5}), opens_thinking=False)
    engine = Recital(lines)
    return evaluate(engine, processor(OMNI), grader, sets, EvaluateSettings(**settings), 8), sets, engine


def test_accuracy_is_the_share_of_right_answers_apart_from_format():
    evaluation, _, engine = recite(
        {"valA": [RIGHT, WRONG, UNTAGGED, RAMBLING], "valB": [WRONG, WRONG]}, batch_size=3
    )
    metrics = evaluation.metrics()
    assert (evaluation.accuracy, evaluation.n, engine.batches) == (0.5, 4, [3, 1, 2])
    expected = {
        "valA/format_rate": 0.5,
        "valA/readable_rate": 0.75,
        "valA/accuracy_when_readable": 2 / 3,
        "valA/truncation_rate": 0.25,
        "valA/accuracy_by_type/count": 1,
        "valA/accuracy_by_type/exist": 0,
        "valB/accuracy": 0,
        "valB/reward": 0.5,
        "valA_valB_gap": 0.5,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["valA/accuracy_low"] < 0.5 < metrics["valA/accuracy_high"]
    assert metrics["valA_valB_gap_low"] < 0 < metrics["valA_valB_gap_high"]
    assert evaluation.table()["correct"] == [True, False, True, False, False, False]


def test_several_samples_give_pass_at_k():
    evaluation, *_ = recite({"val": [[RIGHT, WRONG, WRONG], [WRONG] * 3]}, samples=3, temperature=1)
    assert evaluation.main.pass_at_k == pytest.approx({1: 1 / 6, 2: 1 / 3, 3: 1 / 2})
    with pytest.raises(ValidationError, match="greedy samples are all the same"):
        EvaluateSettings(samples=3)


def test_a_limit_on_rows_draws_the_same_ones_each_time():
    def drawn(seed):
        return recite({"val": [RIGHT] * 20}, max_rows=5, seed=seed)[0].table()["id"]

    assert drawn(0) == drawn(0) != drawn(1) and len(drawn(0)) == 5


def test_a_saved_evaluation_loads_whole_unless_its_format_is_newer(tmp_path):
    evaluation, *_ = recite({"valB": [RIGHT, ""], "valA": [RAMBLING]})
    evaluation.save(tmp_path)
    assert Evaluation.load(tmp_path) == evaluation and list(Evaluation.load(tmp_path).sets) == [
        "valB",
        "valA",
    ]
    (tmp_path / "evaluation.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade omnigrpo"):
        Evaluation.load(tmp_path)


def test_two_models_are_compared_pair_by_pair_and_shown_with_images():
    before, sets, _ = recite({"val": [WRONG] * 12 + [RAMBLING] * 2 + [RIGHT] * 6})
    after, *_ = recite({"val": [RIGHT] * 18 + [WRONG] * 2})
    comparison = compare(before, after)
    main = comparison.main
    assert (main.fixed, main.fixed_from_unreadable, main.broken, main.n) == (14, 2, 2, 20)
    # Seven images got better and one worse.
    assert main.p_value == pytest.approx(2 * (1 + 8) / 2**8) == compare(after, before).main.p_value
    assert main.interval[0] < main.difference == pytest.approx(0.6) and main.interval[1] > 0.6
    assert compare(after, after).metrics()["val/p_value"] == 1

    page = comparison_page(comparison, sets)
    assert "Fixed: 14" in page and "Broken: 2" in page and page.count("data:image/jpeg") == 16
    for shown in (page, evaluation_page(before, sets)):
        assert "&lt;script&gt;" in shown and "<script>" not in shown


def test_evaluations_of_other_rows_are_not_compared():
    with pytest.raises(UserError, match="different rows"):
        compare(recite({"val": [RIGHT] * 2})[0], recite({"val": [RIGHT] * 3})[0])


def test_no_rows_is_an_error_and_not_a_score():
    with pytest.raises(UserError, match="no held-out rows"):
        recite({})


def test_a_real_engine_is_scored_on_what_it_says_whatever_the_batch_size(tmp_path):
    from tests.support.engines import unchanged_engine

    engine, grader = unchanged_engine(), Grader(RewardSettings(), opens_thinking=False)
    sets = data.prepared(data.cogent(tmp_path / "source", data.facts()), tmp_path).held_out

    def responses(**settings):
        return evaluate(engine, engine.processor, grader, sets, EvaluateSettings(**settings), 6).table()[
            "response"
        ]

    requests = [Request(engine.processor.encode(it), 0) for examples in sets.values() for it in examples]
    greedy = engine.generate(requests, Sampling(1, 6, temperature=0))
    assert responses() == [engine.processor.decode(group.completions[0].token_ids) for group in greedy]
    sampled = responses(samples=2, temperature=1)
    assert (
        sampled
        == responses(samples=2, temperature=1, batch_size=1)
        != responses(samples=2, temperature=1, seed=1)
    )


def test_the_engine_is_given_more_than_it_decodes_at_once_from_all_the_sets():
    evaluation, _, engine = recite({"valA": [RIGHT] * 700, "valB": [WRONG] * 400})
    assert engine.batches == [1100]
    assert [(it.n, it.accuracy) for it in evaluation.sets.values()] == [(700, 1), (400, 0)]


def test_a_batch_is_bounded_by_its_images_and_by_the_tokens_that_it_could_take(monkeypatch):
    (media,) = processor(OMNI).encode(examples("val", 1)[0]).media
    size = sum(pixels.nbytes for pixels in media.pixels.values())
    monkeypatch.setattr("omnigrpo.core.evaluation.evaluate.BATCH_PIXEL_BYTES", 3 * size)
    evaluation, _, engine = recite({"val": [RIGHT] * 7})
    assert engine.batches == [3, 3, 1] and [row.index for row in evaluation.main.rows] == list(range(7))
    settings = EvaluateSettings(samples=4, temperature=1)
    assert [settings.prompts_per_batch(tokens) for tokens in (8, 32768)] == [1024, 128]
