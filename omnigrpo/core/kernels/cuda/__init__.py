"""The fast twins. Triton compiles each once per model shape: no length is a constant, and nothing autotunes."""
