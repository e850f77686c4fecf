"""Computation on one device: matmuls, attention, the loss and the optimizer's step."""
