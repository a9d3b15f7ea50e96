"""What the families' Hugging Face formats are made of, and the registry of them."""
