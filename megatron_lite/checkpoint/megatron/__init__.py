"""Reads the weights of Megatron-LM and Megatron-DeepSpeed, without running code from their files."""
