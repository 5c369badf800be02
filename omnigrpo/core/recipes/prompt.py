"""The `prompt` section: the system message, the template for a row's question, and the instruction."""

import re

from pydantic import field_validator

from omnigrpo.core.recipes.section import Section, convergence

AUTOMATIC = "auto"
_OFF = ("false", "off", "none")


class PromptSettings(Section):
    system: str | None = convergence(None, "The system message, for each row that has none of its own.")
    template: str | None = convergence(
        None, "Jinja for the user's turn, over `question` and the row's columns; or a `.jinja` file."
    )
    instruction: str | None = convergence(
        AUTOMATIC,
        "The line that follows each question. `auto` asks for what the rewards check, and `off` adds none.",
    )

    @field_validator("instruction", mode="before")
    @classmethod
    def _off_has_one_spelling(cls, text: object) -> object:
        return "" if not text or str(text).strip().lower() in _OFF else text

    @field_validator("template")
    @classmethod
    def _is_jinja(cls, template: str | None) -> str | None:
        if not template:
            return None
        from jinja2 import Environment, TemplateSyntaxError, meta

        try:
            variables = meta.find_undeclared_variables(Environment().parse(template))
        except TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} is not valid Jinja: {error.message}") from None
        if not variables and (field := re.search(r"(?<!\w)\{(\w+)\}", template)):
            raise ValueError(f"this is Jinja, so write {field[0]} as {{{{ {field[1]} }}}}")
        return template
