"""Other libraries' interfaces, on trunkline's kernels."""
