import numpy as np
import pytest

import latentgym as lg
from latentgym.evaluation.closed_loop import as_controller_factories, compute_stage_costs


def test_the_stage_cost_is_the_quadratic_form():
    run = lg.Trajectory(np.array([[2.0], [0.0]]), np.array([[1.0, 1.0], [0.0, 3.0]]))
    settings = {"output_weight": np.array([[1.0, 0.5], [0.5, 2.0]]), "input_weight": np.array([[3.0]])}
    assert compute_stage_costs(run, settings).tolist() == [16.0, 18.0]


def test_controllers_are_labelled_by_distinct_names():
    assert as_controller_factories(["lqg", lg.MPC]) == {"lqg": lg.LQG, "MPC": lg.MPC}
    with pytest.raises(ValueError, match="distinct names"):
        as_controller_factories(["lqg", "lqg"])
