"""Runs the trainer and the engine as groups of Ray actors, behind the protocols that the loop knows."""
