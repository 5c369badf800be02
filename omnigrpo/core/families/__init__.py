"""Model families, a small package each."""
