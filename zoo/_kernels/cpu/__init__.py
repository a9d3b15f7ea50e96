"""The forms that work around what the CPU compiler does."""
