"""An example of a custom reward. Name one in `rewards.weights` by its import path."""

from omnigrpo.core.example import Example


def letter_share(response: str, example: Example) -> float:
    """Return the share of the response that is ASCII letters and digits.

    It differs between any two samples, even from random weights, so a smoke test always has a gradient.
    """
    return sum(character.isascii() and character.isalnum() for character in response) / max(len(response), 1)
