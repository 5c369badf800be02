"""The `data` section: where the rows come from, and which are kept."""

from omnigrpo.core.recipes.section import Section, convergence


class DataSettings(Section):
    source: str = convergence("synthetic:counting", "A folder, a file, `s3://`, a hub id or a generator.")
