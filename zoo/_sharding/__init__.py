"""Annotations, meshes, and how the two place arrays on devices."""
