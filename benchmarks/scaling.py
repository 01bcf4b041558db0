"""Time and peak memory against the length of the record, on 5 channels.

python benchmarks/scaling.py [longest]
"""

import sys
import time
import tracemalloc

import latentgym as lg

if __name__ == "__main__":
    longest = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    print("| Fit | T | Seconds | Peak MB beside the data | Peak / data |\n|---|--:|--:|--:|--:|")
    for estimator in (lg.LearnedKalman(), lg.HoKalman(), lg.TwoLayerAR(10, 5, 4)):
        estimator.fit(lg.collect("random", 1000))
        for steps in (longest // 100, longest // 10, longest):
            data = lg.collect("random", steps, seed=3)
            start = time.perf_counter()
            estimator.fit(data)
            elapsed = time.perf_counter() - start
            tracemalloc.start()
            estimator.fit(data)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            size = data.u.nbytes + data.y.nbytes
            print(
                f"| {estimator!r} | {steps:,} | {elapsed:.3g} | {peak / 1e6:.0f} | {peak / size:.2f} |",
                flush=True,
            )
