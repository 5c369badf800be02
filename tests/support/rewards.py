"""Rewards that tests name by import path. The grader imports this in a process of its own: keep it light."""

import time


def names_the_colour(response, example):
    """Half of all bytes are ASCII: those say red, and the others say blue."""
    return float(bool(response) and response.isascii() == (example.answer == "red"))


def keeps_to_the_colour(response, example):
    """The same for each character of a longer answer."""
    return sum(names_the_colour(character, example) for character in response) / max(len(response), 1)


def scattered(response, example):
    return sum(response.encode()) % 97 / 97


def only_with_an_image(response, example):
    return scattered(response, example) if example.images else 0.0


def takes_a_while(response, example):
    time.sleep(1)
    return scattered(response, example)


def crashes(response, example):
    raise ConnectionError("the judge is away")


def crashes_on_odd_answers(response, example):
    return crashes(response, example) if int(example.answer) % 2 else 0.0
