"""What flows are made of: preflight checks, the stages' tasks, promotion and nightly scheduling."""
