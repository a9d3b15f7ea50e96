"""Recipes to run with `zoo train`, and to copy."""
