"""The recipe: the YAML file that configures a run, as a pydantic model. Importing it loads no torch."""
