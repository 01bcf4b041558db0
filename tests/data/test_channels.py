import numpy as np
import pytest

from latentgym.data.channels import reorder_channels, select_channels


def test_channels_are_selected_by_normalized_name_or_index():
    assert select_channels(["Feed_Rate", 2], ["feed rate", "steam", "reflux"], "inputs").tolist() == [True, False, True]
    with pytest.raises(ValueError, match="inputs has 3"):
        select_channels(3, ["steam"], "inputs")


def test_columns_follow_shared_names_and_otherwise_their_position():
    signal = np.array([[1.0, 2.0]])
    assert reorder_channels(signal, ["a", "b"], ["B", "A"], "input").tolist() == [[2, 1]]
    assert reorder_channels(signal, ["a", "b"], ["c", "d"], "input").tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="do not match"):
        reorder_channels(signal, ["a", "b"], ["b", "c"], "input")
