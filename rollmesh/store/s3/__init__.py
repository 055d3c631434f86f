"""The mirror of a run folder in an S3 bucket."""
