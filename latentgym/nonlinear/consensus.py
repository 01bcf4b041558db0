"""Trains a network towards the median of several, where the record has no samples.

On a short record, networks that fit equally well respond differently to new inputs, and now and then one runs away.
Their median is better than any of them. It is distilled into one network, on rearranged copies of the record's inputs.
"""

from typing import NamedTuple

import numpy as np

from latentgym.nonlinear.network import Network, run_network
from latentgym.nonlinear.record import Record

SHUFFLED_BLOCK_COUNT = 16


class Consensus(NamedTuple):
    """What several networks agree on.

    Attributes:
        record: the given one, with one more run. That has its inputs backwards and then in shuffled blocks, and the
            median of the networks' free runs as its outputs.
        nearest: the index of the network that is nearest to that median.
        disagreement: the RMS distance of a typical network from it.
    """

    record: Record
    nearest: int
    disagreement: float


def find_consensus(record: Record, networks: list[Network], rng: np.random.Generator) -> Consensus:
    """Return the consensus of `networks`, which were all trained on `record`."""
    blocks = np.array_split(record.u, SHUFFLED_BLOCK_COUNT)
    u = np.vstack([record.u[::-1], *(blocks[index] for index in rng.permutation(len(blocks)))])
    is_start = np.arange(len(u)) == 0
    unmeasured = np.full((len(u), record.y.shape[1]), np.nan)
    responses = np.array([run_network(each, u, unmeasured, is_start)[1] for each in networks])
    y = np.median(responses, axis=0)
    distances = np.sqrt(np.mean((responses - y) ** 2, axis=(1, 2)))
    extended = Record(*(np.concatenate(pair) for pair in zip(record, (u, y, is_start), strict=True)))
    return Consensus(extended, int(distances.argmin()), float(np.median(distances)))
