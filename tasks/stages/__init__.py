"""Each stage's key and task, and the runner that reuses or builds its result."""
