"""A trained model as others receive it: a Hugging Face folder with a card and checksums."""
