"""What a recipe will need, worked out from the model's config alone. Loads no torch."""
