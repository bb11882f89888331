"""The GPU's clocks during a run, since a card that throttles gives other figures."""

import contextlib
import statistics
import subprocess
from collections.abc import Iterator

QUERY = "--query-gpu=clocks.sm,clocks.mem", "--format=csv,noheader,nounits", "--loop=1", "--id=0"


@contextlib.contextmanager
def watched() -> Iterator[dict[str, dict[str, float]]]:
    """Gives a dict that is filled at the end of the block, from a sample each second."""
    clocks: dict[str, dict[str, float]] = {}
    with subprocess.Popen(["nvidia-smi", *QUERY], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield clocks
        finally:
            sampler.terminate()
        samples = [map(int, line.split(",")) for line in sampler.communicate()[0].splitlines()]
    for name, mhz in zip(("sm_mhz", "memory_mhz"), zip(*samples, strict=True), strict=False):
        clocks[name] = dict(least=min(mhz), median=statistics.median(mhz), most=max(mhz))
