"""Temporary home."""
from gemmsmith.lang.instructions.ptx import ptx
from gemmsmith.lang.values import execute


def cluster_arrive_shared() -> None:
    """`cluster_arrive` that publishes only shared memory, and so doesn't wait for a trip to L2."""
    text = "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;"
    execute(ptx("cluster_arrive_shared", text, lambda machine: machine.cluster_arrive(release=True)))
