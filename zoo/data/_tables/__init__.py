"""Tables of the user's own, and their labels."""
