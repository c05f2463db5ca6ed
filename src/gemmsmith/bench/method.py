"""The numbers of the timing method, which `bench` and `run` share."""

GRAPH_US = 3000  # how long one graph should take
MOST_REPEATS = 200  # calls in a graph, unless there are more input sets than this
ROUNDS = 7  # replays of each graph; the median counts
REST_S = 0.01  # before each replay, in a burst measurement
LOAD_S = 0.3  # before a sustained measurement
