"""The checks before a run, which `omnigrpo plan` also prints. They load neither torch nor Prefect."""
