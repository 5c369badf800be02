"""What every part of a recipe shares: strict keys, each described and tagged."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


def convergence(default: Any, description: str, **constraints: Any) -> Any:
    """A key that changes what is learnt or reported. It is part of a stage result's key."""
    return Field(default, description=description, json_schema_extra={"tag": "convergence"}, **constraints)


def execution(default: Any, description: str, **constraints: Any) -> Any:
    """A key that changes only how fast, or where, the work is done."""
    return Field(default, description=description, json_schema_extra={"tag": "execution"}, **constraints)


def section(kind: type["Section"], description: str) -> Any:
    """A nested section, whose own keys carry the tags."""
    return Field(default_factory=kind, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def convergence_settings(self) -> dict[str, Any]:
        """The convergence keys, nested as in the recipe, as JSON values."""
        dumped = self.model_dump(mode="json")
        settings = {}
        for name, field in type(self).model_fields.items():
            if isinstance(value := getattr(self, name), Section):
                if nested := value.convergence_settings():
                    settings[name] = nested
            elif field.json_schema_extra == {"tag": "convergence"}:
                settings[name] = dumped[name]
        return settings
