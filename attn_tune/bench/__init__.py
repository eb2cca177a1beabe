"""Times the public calls beside other libraries' kernels."""
