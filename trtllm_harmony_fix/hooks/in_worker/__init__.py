"""Hooks that run in the engine's workers, on the server's orders."""
