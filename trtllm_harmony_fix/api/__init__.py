"""Reads requests and writes replies for the three APIs, or dialects: Chat Completions, Responses and Messages."""
