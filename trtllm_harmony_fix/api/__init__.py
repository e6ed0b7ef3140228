"""The dialects: a body in, a Request out; events in, SSE or a whole reply out."""
