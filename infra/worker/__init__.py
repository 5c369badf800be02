"""The Prefect worker, and the files that keep it running under systemd or Kubernetes."""
