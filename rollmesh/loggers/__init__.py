"""W&B and TensorBoard. Each is a process that follows the run folder, so none can stop or stall training."""
