"""Images, in each of the ways that they are stored."""
