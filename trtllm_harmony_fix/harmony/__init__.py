"""Token ids in; text, calls and coded faults out. Standard library only, and no I/O."""
