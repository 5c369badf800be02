"""The `publish`, `gate` and `retention` sections: storing, promoting and deleting what a run made."""

import re

from pydantic import field_validator

from omnigrpo.core.recipes.section import Section, execution


class PublishSettings(Section):
    uri: str | None = execution(
        None,
        "A folder or `s3://bucket/prefix`; each model goes to NAME/KEY in it. Unset is OMNIGRPO_HOME/models.",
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
        "The highest acceptable chance of promoting a model that is no better than the champion. A gain or a"
        " regression counts if its p-value is at most twice this.",
        gt=0,
        le=0.25,
    )
    max_guard_drop: float = execution(
        0.05,
        "Refuse a model whose score falls by more than this, significantly or not, on a guard set: any "
        "held-out set but the first.",
        ge=0,
    )


class RetentionSettings(Section):
    days: float = execution(
        14.0, "Delete results, checkpoints, downloads and logs unused for this long.", ge=0
    )
    optimizer_days: float = execution(
        2.0,
        "Delete a finished run's optimizer state after this long. Extending it then starts at step 1.",
        ge=0,
    )
