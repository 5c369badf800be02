"""The trainer and the engine as fleets of Ray actors, behind the interfaces that the loop knows."""
