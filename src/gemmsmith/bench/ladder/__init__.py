"""Checks, counters, times and reports for the ladder's steps. Only `racing` imports PyTorch."""
