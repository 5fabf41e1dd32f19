"""What `trunkline bench` and `trunkline demo` are made of. docs/benchmarking.md has the method."""
