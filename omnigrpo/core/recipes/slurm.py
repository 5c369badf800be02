"""The `cluster.slurm` section: what an allocation asks for."""

from omnigrpo.core.recipes.section import Section


class SlurmSettings(Section):
    pass
