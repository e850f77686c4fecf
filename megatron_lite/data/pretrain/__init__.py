"""Pretraining samples from token files: order, blends, splits and objectives' masks."""
