"""The `retention` section: what `omnigrpo clean` and the nightly clear."""

from omnigrpo.core.recipes.section import Section, execution


class RetentionSettings(Section):
    days: float = execution(14.0, "Clear results, saves, fetched copies and logs unused for this long.", ge=0)
    optimizer_days: float = execution(
        2.0, "Clear a finished run's optimizer state after this long. Extending it then starts anew.", ge=0
    )
