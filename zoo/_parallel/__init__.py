"""What moves data between devices: the batch, the ring, the experts' exchange, the pipeline."""
