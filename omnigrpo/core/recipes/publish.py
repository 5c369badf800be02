"""The `publish` section: where the trained model goes."""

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
