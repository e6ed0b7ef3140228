"""Runs the kernel, stock and edited, against a plain softmax.

Only `result` and `installed` can be imported without NumPy and cuda-python.
"""
