"""The `publish` section: where the trained model goes."""

from omnigrpo.core.recipes.section import Section, execution


class PublishSettings(Section):
    uri: str | None = execution(None, "A folder or `s3://bucket/prefix`. Unset means OMNIGRPO_HOME/models.")
