"""Small things that several packages need. It imports none of them."""
