"""The parts of `benchmarks.gpu_learner`. Each yields the rows of its table."""
