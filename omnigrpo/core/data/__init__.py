"""Turns users' data sets into prepared shards, and reads those back as examples."""
