"""The job of `omnigrpo doctor`: every node is probed, and a shrunken model then goes through a real step."""
