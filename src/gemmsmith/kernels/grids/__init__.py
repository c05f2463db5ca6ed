"""The tile schedulers of the mma and portable kernels, which give each block one tile."""
