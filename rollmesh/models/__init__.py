"""What the engines and the learner share: loading, LoRA, prefix trees, vision and weight chunks."""
