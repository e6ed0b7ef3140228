"""Hooks that the server's process applies. Other ranks apply `download` and `worker-setup` too."""
