"""What a reward of your own looks like. Name one in `rewards.weights` by its import path."""

from omnigrpo.core.data.example import Example


def letter_share(response: str, example: Example) -> float:
    """The share of the response that is ASCII letters and digits.

    It differs between any two samples, even from random weights, so a smoke test always has a gradient.
    """
    return sum(character.isascii() and character.isalnum() for character in response) / max(len(response), 1)
