"""Runs the kernel, stock and edited, against a plain softmax.

Only `result`, `sources` and `on_gpu` can be imported without NumPy and cuda-python.
"""
