"""Patches, one to a module, each with an `install`. Those in the engine's workers never fail a request."""
