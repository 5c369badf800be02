"""Which rank and which replica goes on which node. Loads neither torch nor Ray."""
