"""A recipe, its run directory, and a finished run loaded again."""
