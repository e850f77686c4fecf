"""`make gpu-report`: the tests, checks, benchmarks and profile of a machine with GPUs, in one Markdown file."""
