"""How a model was prompted in its last training, and the part of its card that tells users to do the same."""

from dataclasses import dataclass

from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.recipes.model import ModelSettings

_WITH_IMAGES = """\
import sys

from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(".")
model = AutoModelForImageTextToText.from_pretrained(".")


def ask(question, image_file):
    picture = ImageOps.exif_transpose(Image.open(image_file)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    text = {text}
    turn = {{"role": "user", "content": [{{"type": "image"}}, {{"type": "text", "text": text}}]}}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], add_special_tokens=False, return_tensors="pt")
"""
_TEXT_ONLY = """\
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

processor = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")


def ask(question):
    turn = {{"role": "user", "content": {text}}}
    inputs = processor.apply_chat_template([turn], add_generation_prompt=True, return_tensors="pt")
"""
_ANSWERING = """\
    output = model.generate(**inputs.to(model.device), max_new_tokens={max_new_tokens}, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    print(ask(*sys.argv[1:]))
"""
_NEW_TOKENS = 256  # for a model that was not trained here


@dataclass(frozen=True)
class Prompting:
    model: ModelSettings
    instruction: str
    max_new_tokens: int


def trained_prompting(lineage: Lineage) -> Prompting | None:
    """Return that of the lineage's last run, or None for a model that omnigrpo did not train."""
    if not lineage.runs:
        return None
    prepared, trained = (lineage.runs[-1].results[stage]["inputs"] for stage in ("prepare", "train"))
    settings = trained["settings"]
    return Prompting(
        ModelSettings(**settings["model"]), prepared["instruction"], settings["generation"]["max_new_tokens"]
    )


def use_section(takes_images: bool, prompting: Prompting | None) -> str:
    """Return the card's Markdown on how to ask the model, with a program that does."""
    program = ((_WITH_IMAGES if takes_images else _TEXT_ONLY) + _ANSWERING).format(
        text="question + " + repr(f"\n{prompting.instruction}") if prompting else "question",
        max_new_tokens=prompting.max_new_tokens if prompting else _NEW_TOKENS,
    )
    command = 'python ask.py "QUESTION"' + " IMAGE_FILE" * takes_images
    paragraphs = [
        "## Use",
        *(_prompt_paragraphs(takes_images, prompting) if prompting else ()),
        f"Save this as `ask.py`, and run `{command}` in the model's folder:",
        f"```python\n{program}```",
        "To check the files and serve the model:",
        "```sh\nsha256sum --check SHA256SUMS\nvllm serve .\n```",
        "The licences of the base model and of the training data apply.",
    ]
    return "\n\n".join(paragraphs)


def _prompt_paragraphs(takes_images: bool, prompting: Prompting) -> list[str]:
    image = "the image, then " * takes_images
    return [
        f"It was trained on one user turn with no system prompt: {image}the question, and then this "
        "instruction on a line of its own. Send the instruction with every question.",
        "\n".join(f"    {line}" for line in prompting.instruction.splitlines()),
    ]
