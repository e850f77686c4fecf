"""Data-parallel engines: who keeps which weights, gradients and optimizer state."""
