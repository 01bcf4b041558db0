import numpy as np
import pytest
from plants import simulate_closed_loop, simulate_first_order

import latentgym as lg
from latentgym.identification.data.feedback import select_input_coupling
from latentgym.identification.data.history import select_history
from latentgym.identification.data.preprocessing import preprocess_data


def select_coupling(run, feedthrough=None, may_feed_through=True):
    dataset = preprocess_data([run]).dataset
    return select_input_coupling(dataset, *select_history(dataset), feedthrough, may_feed_through)


@pytest.mark.parametrize("direct", [0.0, 0.5])
def test_an_open_loop_has_no_feedback(direct):
    coupling = select_coupling(lg.Trajectory(*simulate_first_order(noise=0.1, direct=direct)))
    assert coupling.feedthrough.tolist() == [direct > 0]
    assert not coupling.feedback.any()
    assert not coupling.narrow_band.any()


def test_a_proportional_controller_is_feedback_and_not_feedthrough():
    coupling = select_coupling(simulate_closed_loop())
    assert coupling.feedback.all()
    assert not coupling.feedthrough.any()


def test_the_callers_constraints_override_the_data():
    run = lg.Trajectory(*simulate_first_order(noise=0.1, direct=0.5))
    assert not select_coupling(run, may_feed_through=False).feedthrough.any()
    assert not select_coupling(run, feedthrough=np.array([False])).feedthrough.any()


def test_a_sinusoid_has_a_narrow_band():
    coupling = select_coupling(lg.Trajectory(*simulate_first_order(u=np.sin(0.3 * np.arange(2000)))))
    assert coupling.narrow_band.all()
    assert "excites the plant poorly" in coupling.notes[0]


def test_feedback_without_excitation_is_refused():
    with pytest.raises(ValueError, match="cannot be identified"):
        select_coupling(simulate_closed_loop(reference=0.0))
