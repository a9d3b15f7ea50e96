"""Each computation as a plain reference, beside the forms that are tuned for some hardware."""
