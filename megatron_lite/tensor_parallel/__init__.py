"""Layers whose weights are split across ranks, and the descriptions of those splits."""
