"""Experts that are dealt to ranks, and the tokens' way to them and back."""
