"""The base of every recipe section, with its tagged keys, and which of them go into a result's key."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

# The first release hashed these even at their defaults. Never add to this table.
_ALWAYS_KEYED = {
    "model": "source revision hf_config context split_images",
    "data": "source mix held_out held_out_share max_prompt_tokens text_only_rows",
    "data.columns": "image question answer",
    "data.limits": "faulty_share megapixels image_mib row_kib archive_gib archive_ratio",
    "data.synthetic": "seed images size max_objects",
    "rewards": "answer_format think weights accuracy timeout_s",
    "generation": "max_new_tokens temperature top_p top_k logprobs max_images overlap",
    "train": "steps seed first_row prompts_per_step group_size updates_per_step sampling_rounds precision "
    "freeze",
    "train.loss": "baseline scale_by_std level clip_low clip_high dual_clip kl importance_cap mask_truncated",
    "train.optimizer": "lr warmup_steps warmup_from beta1 beta2 eps weight_decay clip_grad state",
    "train.mismatch": "limit action",
    "evaluate": "max_rows samples temperature seed",
    "gate": "false_promotion_rate max_guard_drop",
}


def convergence(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a key that changes what is learnt or reported. It is part of a stage result's key."""
    return Field(default, description=description, json_schema_extra={"tag": "convergence"}, **constraints)


def execution(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a key that changes only how fast, or where, the work is done."""
    return Field(default, description=description, json_schema_extra={"tag": "execution"}, **constraints)


def section(kind: type["Section"], description: str) -> Any:
    """Declare a nested section, whose own keys carry the tags."""
    return Field(default_factory=kind, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def convergence_settings(self) -> dict[str, Any]:
        """Return the convergence keys as JSON values, nested as in the recipe."""
        dumped = self.model_dump(mode="json")
        settings = {}
        for name, field in type(self).model_fields.items():
            if isinstance(value := getattr(self, name), Section):
                if nested := value.convergence_settings():
                    settings[name] = nested
            elif field.json_schema_extra == {"tag": "convergence"}:
                settings[name] = dumped[name]
        return settings


def keyed_values(section: Section, key: str, values: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the values to hash for a result, without newer keys at their defaults, so old hashes hold.

    `key` is the section's dotted name. `values` is a dump of it, by default its convergence settings.
    """
    kept = {}
    for name, dumped in (section.convergence_settings() if values is None else values).items():
        value = getattr(section, name)
        default = type(section).model_fields[name].get_default(call_default_factory=True)
        if isinstance(value, Section):
            nested = keyed_values(value, f"{key}.{name}", dumped)
            if nested or not isinstance(default, Section):  # an optional section counts by being there
                kept[name] = nested
        elif name in _ALWAYS_KEYED.get(key, "").split() or value != default:
            kept[name] = dumped
    return kept
