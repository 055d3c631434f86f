"""The spellings of verl, VAGEN, GRL and Hydra."""
