"""A recipe: one YAML file, one pydantic model. Importing it loads no torch."""
