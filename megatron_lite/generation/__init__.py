"""Decoding on a sharded model, and scores of what it generates."""
