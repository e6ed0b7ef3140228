"""Runs one model turn against an engine, under a request's rules."""
