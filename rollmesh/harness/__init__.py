"""What environments are built from."""
