"""Serve gpt-oss on TensorRT-LLM without losing tool calls."""

__version__ = "0.1.0"
