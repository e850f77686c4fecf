"""Running the GPU's branches without a GPU, on tensors that have no storage, and counting what they would cost."""
