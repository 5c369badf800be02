"""The statistical tests and the training lineage that decide whether a model becomes the champion."""
