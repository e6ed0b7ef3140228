"""Finds out whether speculation pays on this machine, and at which draft length. It begins in tuner.py."""
