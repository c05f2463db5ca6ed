"""What `convert` fuses in eager mode. `entry.py` lists the three ways, and docs/models.md describes them."""
