"""The `publish`, `gate` and `retention` sections: what becomes of a trained model."""

import re

from pydantic import field_validator

from omnigrpo.core.recipes.section import Section, execution


class PublishSettings(Section):
    uri: str | None = execution(
        None,
        "A folder or `s3://bucket/prefix`; each model gets NAME/KEY in it. Unset is OMNIGRPO_HOME/models.",
        min_length=1,
    )

    @field_validator("uri")
    @classmethod
    def _is_a_folder_or_a_bucket(cls, uri: str | None) -> str | None:
        if uri and "://" in uri and not re.match(r"s3://[^/]", uri):
            raise ValueError(f"give a folder's path or s3://bucket/prefix, not {uri!r}")
        return uri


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


class RetentionSettings(Section):
    days: float = execution(14.0, "Clear results, saves, fetched copies and logs unused for this long.", ge=0)
    optimizer_days: float = execution(
        2.0, "Clear a finished run's optimizer state after this long. Extending it then starts anew.", ge=0
    )
