"""The gated delta net: linear attention whose state forgets, and corrects what it holds for a key."""
