"""All that Dynamo, the tracer of `torch.compile` and of strict `torch.export`, needs from gemmsmith.

Dynamo traces `entry.py` and the user's functions, and no other part of a product:

1. `entry.py` flattens a call's arguments, and calls each of the user's functions on stand-in tensors.
2. `functions.py` records the graph nodes that the stand-ins passed through as an expression.
   `numpy_calls.py` lets NumPy's functions take them.
3. `node.py` leaves one node in the graph. When that node runs, it calls the public function again.
"""
