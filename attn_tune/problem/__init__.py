"""What is computed: specs, workloads, inputs, the float64 reference and the checker."""
