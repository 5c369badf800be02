"""The shipped verification cards, and the command that verifies a library-only setup."""
