"""The `cluster.container` section: Ray in containers, through the Docker API."""

from omnigrpo.core.recipes.section import Section


class ContainerSettings(Section):
    pass
