"""Attention over a sequence that is cut up: among ranks, into documents, or by a window."""
