"""SLICOT's subspace identification, through `moen4` of Octave's control package."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import scipy.io

import latentgym as lg

SCRIPT = """
pkg load control; warning off; load(argv(){1});
models = cell(numel(block_sizes), 6);
for k = 1:numel(block_sizes)
  try
    seconds = Inf;
    for repeat = 1:repeats
      tic; [model, x0, info] = moen4(iddata(y, u, 1), order, "s", block_sizes(k)); seconds = min(seconds, toc);
    end
    models(k, :) = {model.a, model.b, model.c, model.d, info.K, seconds};
  end
end
save("-v6", argv(){1}, "models");
"""
ABSENT = "SLICOT is left out: Octave is not installed (Debian: octave, octave-control, libopenblas0-serial)."


def is_available():
    return shutil.which("octave") is not None


def run_moen4(data, order, block_sizes, repeats=1):
    """Return {block size: (model, seconds inside Octave)} for the sizes that succeed."""
    with tempfile.TemporaryDirectory() as directory:
        path, script = Path(directory, "data.mat"), Path(directory, "fit.m")
        numbers = {"order": float(order), "block_sizes": np.array(block_sizes, dtype=float), "repeats": float(repeats)}
        scipy.io.savemat(path, {"u": data.u, "y": data.y} | numbers)
        script.write_text(SCRIPT)
        subprocess.run(["octave", "-q", script, path], capture_output=True, check=False)
        rows = scipy.io.loadmat(path).get("models", [])
    return {
        size: (lg.InnovationModel(*row[:5]), row[5].item())
        for size, row in zip(block_sizes, rows, strict=False)
        if row[0].size and all(np.isfinite(matrix).all() for matrix in row)
    }
