"""Text on its way to a terminal."""


def shown(text: object) -> str:
    """Text from a model or a server, made safe for a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
