"""Hooks in the processes that run the engine. They may warn, but never fail a request or a start."""
