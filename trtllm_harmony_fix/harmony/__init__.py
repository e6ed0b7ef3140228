"""Reads and writes Harmony, the message format of gpt-oss.

The parser turns token ids into text, calls and coded faults. This package uses only the standard library, and does no
I/O.
"""
