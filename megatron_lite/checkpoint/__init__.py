"""Stored weights and training state, addressed by logical tensor and box."""
