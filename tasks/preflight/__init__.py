"""What `omnigrpo plan` and the plan task find out. Loads neither torch nor Prefect."""
