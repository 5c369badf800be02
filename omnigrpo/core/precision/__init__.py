"""Training in FP8, MXFP8 and NVFP4: weights stay in bf16, and the inputs of matrix products are quantised."""
