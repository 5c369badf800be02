"""The `gate` section: when a model becomes the champion."""

from omnigrpo.core.recipes.section import Section


class GateSettings(Section):
    pass
