"""Speed and memory, measured beside other libraries. Run them with nothing else on the machine."""
