class RequestError(RuntimeError):
    """One request has failed, through its own fault or the engine's."""
