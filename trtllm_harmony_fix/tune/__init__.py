"""Finds out whether speculation pays on this machine, and at which draft length. Start reading at tuner.py."""
