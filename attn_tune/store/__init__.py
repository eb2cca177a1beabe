"""What is kept on disk: the database of trials, the shipped results and the compiled kernels."""
