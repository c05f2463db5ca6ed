"""Run a flattened call on arrays that have memory. One cache maps the call's signature to a bound plan."""
