"""What the driver does around the training loop."""
