"""The parts of calibrate.py. Each of its `MODELS` fits some rates, and has these names:

TABLES                             the tables that it fits
draw(rng)                          a random product
worth_timing(corner, device, rng)  the params to time for it, and about how long one call takes
counted(corner, device, params)    a kernel's work, as a `fitting.Counted`
"""
