"""The GPU's own instructions. Each has its PTX and its NumPy meaning side by side."""
