"""The flags and the defaults of Megatron-LM and Megatron-DeepSpeed, in terms of our options."""
