"""The `rewards` section: what a response earns."""

from omnigrpo.core.recipes.section import Section


class RewardSettings(Section):
    pass
