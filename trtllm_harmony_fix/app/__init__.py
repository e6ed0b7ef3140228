"""The start-up, which begins in start.py."""
