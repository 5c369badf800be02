"""The `retention` section: what is cleared, and when."""

from omnigrpo.core.recipes.section import Section


class RetentionSettings(Section):
    pass
