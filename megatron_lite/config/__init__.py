"""Settings as frozen dataclasses that check their own fields. Nothing here imports torch."""
