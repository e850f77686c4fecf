"""Megatron's .bin and .idx token files: reading, writing, merging and making them from text."""
