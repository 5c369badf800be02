"""What scheduled runs need beyond a run: a budget, and one run at a time."""
