"""Predicting a layout's memory and speed without running it."""
