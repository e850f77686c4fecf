"""What a run does beside its steps: logging, profiling, saving and evaluating."""
