"""Patches of TensorRT-LLM, one to a module, each with an `install` function.

An error in a hook that runs in the engine's workers must never fail a request.
"""
