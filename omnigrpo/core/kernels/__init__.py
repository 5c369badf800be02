"""The hot operations, each with a plain PyTorch twin that is also the CPU path."""
