"""Stores data and models under OMNIGRPO_HOME and in S3, and clears what is no longer needed."""
