"""What the tests of the public functions, the kernels and the CUDA back end share."""
