import numpy as np

import latentgym as lg
from latentgym.identification.data.imputation import impute_gaps, needs_imputation
from latentgym.identification.data.preprocessing import preprocess_data


def make_dataset():
    """The second output is the first, two samples late."""
    u, y = np.random.default_rng(0).standard_normal((2, 600))
    return preprocess_data([lg.Trajectory(u[2:], np.column_stack([y[2:], y[:-2]]))]).dataset


def mask_rows(dataset, rows, outputs):
    mask = np.zeros(dataset.y.shape, dtype=bool)
    mask[np.ix_(rows, outputs)] = True
    return dataset.mask_outputs(mask)


def test_a_slow_sensor_is_regressed_on_the_dense_channels():
    dataset = make_dataset()
    sparse = mask_rows(dataset, np.arange(len(dataset)) % 3 != 2, [1])
    assert needs_imputation(sparse)
    np.testing.assert_allclose(impute_gaps(sparse).y[2:], dataset.y[2:], atol=1e-9)


def test_a_short_gap_is_interpolated_and_a_pause_stays_missing():
    dataset = make_dataset()
    with_gaps = mask_rows(dataset, [50, *range(100, 120)], [0, 1])
    assert not needs_imputation(with_gaps)
    imputed = impute_gaps(with_gaps)
    np.testing.assert_allclose(imputed.y[50], (dataset.y[49] + dataset.y[51]) / 2)
    assert np.flatnonzero(np.isnan(imputed.y[:, 0])).tolist() == list(range(100, 120))
