"""MLflow: one run for each flow run, and the model registry."""
