"""Recipes, and the run directories that they write."""
