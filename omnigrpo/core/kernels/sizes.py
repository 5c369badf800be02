"""The kernels' sizes that `plan` counts too. Loads no torch."""

CHUNK_LOGITS = 2**29  # that the fast output layer holds at once
