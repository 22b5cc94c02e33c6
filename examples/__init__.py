"""Scripts to run and to read. The benchmarks import their Llama."""
