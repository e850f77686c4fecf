"""Text to tokens to samples. Nothing here imports torch."""
