"""Looking at what a model computes."""
