"""The evidence on which a model becomes the champion, and stays it."""
