"""Small utilities that several packages need. This package imports none of those packages."""
