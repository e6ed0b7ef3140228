"""Asks a running server for tool calls, and judges what comes back."""
