"""This machine and this process: folders, environment, secrets, signals and the terminal."""
