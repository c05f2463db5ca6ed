"""Fusion in eager mode, for `convert`. `entry.py` lists the kinds of module that it recognizes."""
