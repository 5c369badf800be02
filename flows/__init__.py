"""Prefect flows and the command line."""

# For `--help` and the run forms. It is here because `--help` may not import the recipes' classes.
MODEL_HELP = "A hub id, a Hugging Face folder, a checkpoint, s3://..., or models:/NAME@ALIAS."
