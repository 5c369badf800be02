"""Lists a recipe's dotted keys, and says what is wrong with one and which was meant."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic_core import ErrorDetails

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.section import Section

# What other trainers call our keys. By spelling alone, each would be taken for an unrelated key.
_KNOWN_ELSEWHERE_AS = {
    "train.optimizer.lr": ("learning_rate",),
    "train.optimizer.schedule": ("lr_scheduler_type", "lr_scheduler", "warmup_style"),
    "sft.lr": ("learning_rate", "optimizer"),
    "sft.schedule": ("lr_scheduler_type", "lr_scheduler"),
    "sft.batch_size": ("prompts_per_step", "train_batch_size"),
    "sft.steps": ("max_steps", "num_steps", "epochs"),
    "prompt.system": ("system_prompt",),
    "prompt.template": ("format_prompt",),
    "train.loss.kl": ("beta", "kl_coef"),
    "train.lora.rank": ("lora_rank", "lora_r", "train.lora.r"),
    "train.lora.alpha": ("lora_alpha",),
    "train.lora.targets": ("target_modules",),
    "train.group_size": ("num_generations",),
    "train.prompts_per_step": ("train.batch_size", "train_batch_size"),
    "train.steps": ("max_steps", "num_steps", "epochs"),
    "generation.max_new_tokens": ("max_completion_length", "max_tokens"),
    "model.source": ("model.name", "model.path", "model_name"),
    "data.source": ("data.name", "data.path", "dataset"),
    "cluster.gpus_per_node": ("gpus", "num_gpus"),
}
_MIN_SIMILARITY = 0.7


def recipe_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key with its pydantic field, sections included, in the order of the model."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for nested in _sections_in(field.annotation):
            yield from recipe_keys(nested, f"{prefix}{name}.")


def section_keys(optional: bool = False) -> set[str]:
    """Return the keys of the sections that every recipe has, or else of those that it may leave out."""
    return {
        key
        for key, field in recipe_keys()
        for section in _sections_in(field.annotation)
        if field.annotation == (section | None if optional else section)
    }


def _sections_in(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in _sections_in(argument)]


def explain(details: ErrorDetails, root: type[Section]) -> str:
    """Turn a pydantic error, from validating a file as `root`, into a line that names the key and remedy."""
    key = ".".join(str(part) for part in details["loc"])
    match details["type"]:
        case "extra_forbidden":
            return f"{key}: no such key.{_suggest_key(key, root)}"
        case "value_error":
            return f"{key or 'recipe'}: {details['ctx']['error']}"
        case "string_pattern_mismatch":
            return f"{key}: use only A-Z a-z 0-9, and _ . - after the first, not {details['input']!r}"
        case _ if details["input"] is None:
            return f"{key}: it has no value; give it one, or remove the key"
        case "literal_error" if key == "cluster.gpu":
            return (
                f"{key}: should be {details['ctx']['expected']}, not {details['input']!r}. "
                "For another GPU, set it to null, and set cluster.gpu_memory_gib."
            )
        case "missing":
            return f"{key}: this key is required"
        case "model_type":
            return f"{key}: this is a section, not {details['input']!r}.{_keys_under(key, root)}"
        case "dict_type":
            return f"{key}: this maps names to values; write {key}.NAME=VALUE, not {details['input']!r}"
        case "tuple_type" | "list_type":
            return f"{key}: this is a list; write it as [a, b], not {details['input']!r}"
    return f"{key}: {details['msg'].removeprefix('Input ')}, not {details['input']!r}"


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    return _one_of(difflib.get_close_matches(word, choices, n=1))


def _suggest_key(key: str, root: type[Section]) -> str:
    keys = [known for known, _ in recipe_keys(root)]
    key = _without_indices(key)
    if key in keys:
        return " Nest it in its section: dotted keys work only with --set."
    section, _, name = key.lower().rpartition(".")
    # The warm-up's keys have the names of GRPO's, so neither are offered for the other's.
    keys = [known for known in keys if known.startswith("sft.") == key.startswith("sft.")]
    renamed = [own for own, others in _KNOWN_ELSEWHERE_AS.items() if own in keys and {key, name} & {*others}]
    # The right name in the wrong section is likelier than a misspelling.
    misplaced = [known for known in keys if known.rpartition(".")[2] == name]
    close = difflib.get_close_matches(name, _names_under(section, root), n=1, cutoff=_MIN_SIMILARITY)
    misspelt = [f"{section}.{it}".lstrip(".") for it in close]
    return _one_of(renamed or misplaced or misspelt) or _keys_under(section, root)


def _one_of(choices: Sequence[str]) -> str:
    return f" Did you mean {' or '.join(choices)}?" if choices else ""


def _keys_under(section: str, root: type[Section]) -> str:
    names = _names_under(_without_indices(section), root)
    return f" The keys there are {', '.join(names)}." if names else ""


def _names_under(section: str, root: type[Section]) -> list[str]:
    parts = (known.rpartition(".") for known, _ in recipe_keys(root))
    return [name for parent, _, name in parts if parent == section]


def _without_indices(key: str) -> str:
    """Remove list indices from a dotted key."""
    return re.sub(r"\.\d+(?=\.|$)", "", key)
