"""The job of `omnigrpo doctor`: it probes every node, then takes a tiny model through a real step."""
