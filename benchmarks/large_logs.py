"""Time loading and fitting a large D4RL-style log, and measure the memory that it adds.

Each size runs in its own process. The addition is the difference in peak resident memory from a log of 10,000 rows.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np


def write(path, rows, width):
    """Returns the bytes of its arrays."""
    rng = np.random.default_rng(0)
    arrays = {"observations": rng.random((rows, width), np.float32), "actions": rng.random((rows, 1), np.float32)}
    arrays |= {"rewards": rng.random(rows, np.float32), "terminals": np.zeros(rows, bool)}
    arrays["timeouts"] = np.arange(rows) % 200 == 199
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return sum(array.nbytes for array in arrays.values())


def measure(path):
    """The seconds of `inspect` and of a short run, and the peak bytes."""
    import reverie

    start = time.perf_counter()
    reverie.inspect(path)
    inspected = time.perf_counter()
    reverie.train_offline(path, out=path.with_suffix(""), steps=1, model_updates=240, quiet=True)
    return inspected - start, time.perf_counter() - inspected, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--width", type=int, default=3)
    arguments, peaks = parser.parse_args(), []
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for rows in (10_000, arguments.rows):
            path = Path(folder, f"{rows}.h5")
            size = pool.submit(write, path, rows, arguments.width).result()
            inspecting, running, peak = pool.submit(measure, path).result()
            peaks.append(peak)
            print(f"{rows:,} rows, {size / 1e6:.0f} MB: inspect {inspecting:.1f} s, run {running:.1f} s")
    print(
        f"Peaks {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB: {(peaks[1] - peaks[0]) / size:.2f} times the arrays"
    )
