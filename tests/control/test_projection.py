import numpy as np
import pytest

from latentgym.control.projection import Projection, Rows

SIGNAL = np.ones(1)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("slack", [0.0, 2.0])
def test_one_row_has_its_closed_form_in_any_unit(unit, slack):
    direction = np.array([[3.0, 4.0]])
    rows = Rows(unit * direction, np.array([[10 * unit]]), np.array([-np.inf]), np.zeros(1), np.array([slack * unit]))
    projection = Projection(rows)
    expected = -10 * direction[0] / (25 + slack**2)
    np.testing.assert_allclose(projection.solve(projection.compute_margins(SIGNAL)), expected, rtol=1e-9)
    np.testing.assert_allclose(rows.compute_active_law() @ SIGNAL, expected)


@pytest.mark.parametrize("lower", [[-1.0, -1.0], [1.0, 1.0]], ids=["inactive", "infeasible"])
def test_there_are_no_moves_without_a_need_or_a_solution(lower):
    projection = Projection(
        Rows(np.array([[1.0], [-1.0]]), np.zeros((2, 1)), np.array(lower), np.full(2, 5), np.zeros(2))
    )
    assert projection.solve(projection.compute_margins(SIGNAL)) is None
