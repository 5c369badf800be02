"""Recovers how a model was prompted in training, and writes the card's program that does the same."""

from dataclasses import dataclass

from omnigrpo.core.data.prompts import QUESTION_VARIABLES, PromptFormat
from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.model import ModelSettings

_WITH_IMAGES = """\
import sys

{imports}from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(".")
model = AutoModelForImageTextToText.from_pretrained(".")
{constants}

def ask(question, image_file{parameters}):
    picture = ImageOps.exif_transpose(Image.open(image_file)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
{text}
    turn = {{"role": "user", "content": {content}}}
    prompt = processor.apply_chat_template([{system}turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], add_special_tokens=False, return_tensors="pt")
"""
_TEXT_ONLY = """\
import sys

{imports}from transformers import AutoModelForCausalLM, AutoTokenizer

processor = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
{constants}

def ask(question{parameters}):
{text}
    turn = {{"role": "user", "content": text}}
    inputs = processor.apply_chat_template([{system}turn], add_generation_prompt=True, return_tensors="pt")
"""
_ANSWERING = """\
    output = model.generate(**inputs.to(model.device), max_new_tokens={max_new_tokens}, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens={skip})


if __name__ == "__main__":
    print(ask(*sys.argv[1:]))
"""
_FILLING_IN = """\
    values = {"question": question, "content": question} | dict(column.split("=", 1) for column in columns)
    question = template.render(values).strip()
"""
_SPLITTING = """
    before, _, text = text.rpartition("<image>")
    lead = [{"type": "text", "text": before}] if before else []"""
_NEW_TOKENS = 256  # for a model that was not trained here


@dataclass(frozen=True)
class Prompting:
    model: ModelSettings
    instruction: str
    max_new_tokens: int
    system: str | None = None
    template: str | None = None

    @property
    def columns(self) -> list[str]:
        return [it for it in PromptFormat(template=self.template).variables if it not in QUESTION_VARIABLES]


def trained_prompting(lineage: Lineage) -> Prompting | None:
    """Return how the lineage's last run prompted the model, or None if omnigrpo did not train it."""
    if not lineage.runs:
        return None
    run = lineage.runs[-1]
    trained = run.results.get("train") or run.results["sft"]  # the second has no `generation`
    prepared, settings = run.results["prepare"]["inputs"], trained["inputs"]["settings"]
    return Prompting(
        ModelSettings(**settings["model"]),
        prepared["instruction"],
        settings.get("generation", dict(GenerationSettings()))["max_new_tokens"],
        run.system or prepared.get("system"),
        prepared.get("template"),
    )


def use_section(takes_images: bool, prompting: Prompting | None, has_channels: bool = False) -> str:
    """Return the model card's section on how to prompt the model, with an example program."""
    asked = prompting or Prompting(ModelSettings(), "", _NEW_TOKENS)
    command = 'python ask.py "QUESTION"' + " IMAGE_FILE" * takes_images
    command += "".join(f" {name}=VALUE" for name in asked.columns)
    paragraphs = [
        "## Use",
        *(_prompt_paragraphs(takes_images, prompting) if prompting else ()),
        f"Save this as `ask.py`, and run `{command}` in the model's folder:",
        f"```python\n{_program(takes_images, asked, has_channels)}```",
        "To check the files and serve the model:",
        "```sh\nsha256sum --check SHA256SUMS\nvllm serve .\n```",
        "The licences of the base model and of the training data apply.",
    ]
    return "\n\n".join(paragraphs)


def _program(takes_images: bool, prompting: Prompting, has_channels: bool) -> str:
    instruction = " + " + repr(f"\n{prompting.instruction}") if prompting.instruction else ""
    blanks = dict.fromkeys(("imports", "constants", "parameters", "system"), "")
    blanks |= {
        "text": f"    text = question{instruction}",
        "content": '[{"type": "image"}, {"type": "text", "text": text}]',
    }
    if system := prompting.system:
        content = [{"type": "text", "text": system.strip()}] if takes_images else system.strip()
        blanks["constants"] += f"system = { {'role': 'system', 'content': content}!r}\n"
        blanks["system"] = "system, "
    if template := prompting.template:
        blanks["imports"] = (
            "from jinja2 import StrictUndefined\nfrom jinja2.sandbox import SandboxedEnvironment\n"
        )
        blanks["constants"] += (
            f"template = SandboxedEnvironment(undefined=StrictUndefined).from_string({template!r})\n"
        )
        blanks |= {
            "parameters": ", *columns",
            "text": _FILLING_IN + blanks["text"] + _SPLITTING * takes_images,
        }
        blanks["content"] = f"lead + {blanks['content']}"
    program = (_WITH_IMAGES if takes_images else _TEXT_ONLY) + _ANSWERING
    filled = program.format(**blanks, max_new_tokens=prompting.max_new_tokens, skip=not has_channels)
    # Backticks can only be inside a string, where they might be taken for the end of the code block.
    return filled.replace("```", r"\x60\x60\x60")


def _prompt_paragraphs(takes_images: bool, prompting: Prompting) -> list[str]:
    texts = {
        "this system message": prompting.system,
        "this Jinja template for the user's turn": prompting.template,
        "this instruction after the question, on a line of its own": prompting.instruction,
    }
    image = "the image, unless the text places it, and then " * takes_images
    paragraphs = [f"In training, the user's turn held {image}the question. Prompt the model in the same way."]
    if effort := prompting.model.reasoning_effort:
        paragraphs.append(f"Its `reasoning_effort` was `{effort}`. Send that with each request to a server.")
    for what, text in texts.items():
        if text:  # indented rather than fenced, so that no text can end the block
            paragraphs += [f"It was trained with {what}:", "\n".join(f"    {it}" for it in text.splitlines())]
    return paragraphs
