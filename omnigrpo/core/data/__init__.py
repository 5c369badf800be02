"""From data as people have it to prepared shards, and back out as examples."""
