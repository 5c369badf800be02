"""The `cluster.kuberay` section: the RayJob of each stage."""

from omnigrpo.core.recipes.section import Section


class KubeRaySettings(Section):
    pass
