"""Models as lists of blocks, built from tensor-parallel layers."""
