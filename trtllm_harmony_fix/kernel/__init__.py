"""Finds, checks and edits the XQA attention kernel's source in TensorRT-LLM's libraries, without importing it."""
