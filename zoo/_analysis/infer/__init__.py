"""Finding a model's splits from the trace of its loss."""
