"""The library: no Prefect, Ray, MLflow or boto3."""
