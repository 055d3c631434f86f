"""Text games and data sets, behind one agent layer that speaks GRL's prompts and answer format."""
