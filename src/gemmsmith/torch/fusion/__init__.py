"""Fusion in eager mode, for `convert`. `entry.py` lists its three kinds; see docs/models.md."""
