"""The `gate` section: when a model becomes the champion."""

from omnigrpo.core.recipes.section import Section, execution


class GateSettings(Section):
    false_promotion_rate: float = execution(
        0.025,
        "The most often that a model no better than the champion is promoted. The p-value must be at most "
        "twice this, as must one that shows a regression.",
        gt=0,
        le=0.25,
    )
    max_guard_drop: float = execution(
        0.05,
        "The most accuracy that a guard set (any held-out set but the first) may lose, even by chance.",
        ge=0,
        le=1,
    )
