"""Hooks that run in the engine's workers. The server tells each worker which of them to apply."""
