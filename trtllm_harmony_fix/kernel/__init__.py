"""Knows the XQA attention kernel's source inside TensorRT-LLM's libraries. Imports no TensorRT-LLM."""
