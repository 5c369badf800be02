"""The `evaluate` section: how a model is scored on held-out rows."""

from omnigrpo.core.recipes.section import Section


class EvaluateSettings(Section):
    pass
