"""The files through which a task and its job talk."""
