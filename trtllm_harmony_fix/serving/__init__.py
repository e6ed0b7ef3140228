"""Answers the routes of gpt-oss, over any backend. Imports no TensorRT-LLM."""
