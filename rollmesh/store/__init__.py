"""The run folder and its checkpoints, on disk or mirrored to S3."""
