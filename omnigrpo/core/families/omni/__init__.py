"""Nemotron 3 Nano Omni: a RADIO tower and a projector before a Nemotron-H."""
