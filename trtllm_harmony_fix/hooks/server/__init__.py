"""Hooks in the process that serves HTTP."""
