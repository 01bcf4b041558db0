"""Times each feature beside its fastest peer, in one run.

    [SEED=1] python benchmarks/speed.py [group ...]

Each figure is the best of a few warm calls. Peak memory is what Python and NumPy allocate in one call.
"""

import itertools
import sys

from speed_filters import time_filters, time_responses, time_trackers
from speed_fits import time_adam, time_broken_records, time_fits
from speed_interfaces import time_commands, time_files
from speed_loops import time_designs, time_envs, time_mpc, time_vectors
from timing import measure_peak_megabytes, time_alternately, time_best_call

GROUPS = {
    group.__name__.removeprefix("time_"): group
    for group in (
        time_fits,
        time_broken_records,
        time_adam,
        time_filters,
        time_responses,
        time_trackers,
        time_envs,
        time_vectors,
        time_mpc,
        time_designs,
        time_files,
        time_commands,
    )
}

if __name__ == "__main__":
    print("| Task | latentgym | Peak MB | Fastest peer | Peer | Ratio |\n|---|--:|--:|---|--:|--:|")
    known = {}
    for task, subject, peers in itertools.chain.from_iterable(GROUPS[name]() for name in sys.argv[1:] or GROUPS):
        subject()  # compiles
        memory = measure_peak_megabytes(subject)
        known |= {peer: time_best_call(peer) for peer in peers.values() if peer not in known}
        best = min(peers, key=lambda name: known[peers[name]])
        times = time_alternately(subject, peers[best], known[peers[best]])
        shown = [f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms" for value in times]
        memory = "" if task.startswith(("latentgym", "import")) else f"{memory:.1f}"
        print(f"| {task} | {shown[0]} | {memory} | {best} | {shown[1]} | {times[1] / times[0]:.3g}× |", flush=True)
