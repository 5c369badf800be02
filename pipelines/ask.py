"""Has `recipe.model` answer one question, decoding as evaluation does."""

import base64

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.prepare import make_length_filter
from omnigrpo.core.data.rows import Drop
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example, ImageFile
from omnigrpo.core.groups import opens_thinking
from omnigrpo.core.images import upright_size
from omnigrpo.core.rewards.extract import final_answer, without_reasoning
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import AskSpec, Summary
from omnigrpo.pipelines.harness import run_job
from omnigrpo.pipelines.workers.launch import start_evaluator


def main(spec: AskSpec, journal: Journal) -> Summary:
    recipe = spec.recipe.for_evaluation()
    images = tuple(ImageFile(str(number), base64.b64decode(text)) for number, text in enumerate(spec.images))
    length_filter = make_length_filter(recipe)
    try:
        length_filter.measure(spec.question, [upright_size(image.data) for image in images], spec.history)
    except Drop as drop:
        raise UserError(f"The model cannot be asked this: {drop.reason} ({drop.detail}).") from None
    prompt = length_filter.processor.encode(
        Example("question", spec.question, "", images, history=spec.history)
    )
    journal.progress(0, note=f"starting the {recipe.generation.chosen_engine} engine")
    sampling = Sampling(1, recipe.generation.max_new_tokens, recipe.evaluate.temperature)
    with start_evaluator(resolve_model(recipe.model).weights_folder(), recipe) as engine:
        (completion,) = engine.generate([Request(prompt, recipe.evaluate.seed)], sampling)[0].completions
    response = length_filter.processor.decode(completion.token_ids)
    return {
        "response": response,
        "answer": final_answer(without_reasoning(response, opens_thinking(prompt.text))),
        "truncated": completion.finish_reason == "length",
        "prompt": prompt.text,
    }


if __name__ == "__main__":
    run_job(main, AskSpec)
