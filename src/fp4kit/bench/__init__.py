"""The benchmarks behind `fp4kit bench` and `fp4kit tune`. Each checks a result before it times it."""
