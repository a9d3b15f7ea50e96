"""Running single-example code over batches and meshes."""
