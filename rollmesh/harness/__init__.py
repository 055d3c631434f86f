"""What every environment runs behind, and what environments are built from."""
