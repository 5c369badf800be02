"""The recipe: the YAML file that configures a run, as a pydantic model. Importing it loads no torch."""

# The variable with the judge's key. It is here because `--help` may not import the recipes' classes.
JUDGE_KEY = "OMNIGRPO_JUDGE_API_KEY"
