"""Turning text into tokens, and tokens into samples. Nothing here imports torch."""
