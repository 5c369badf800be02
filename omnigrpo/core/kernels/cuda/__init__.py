"""The fast twins. Each compiles once per model shape: no length is a constant, and nothing autotunes."""
