import pytest

from latentgym.envs.registry import as_env, get_env_name


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("Random", "random"), ("latentgym/RandomLDS-v0", "random"), ("Pendulum-v1", "Pendulum-v1")],
)
def test_names_and_ids_resolve_to_a_label(argument, expected):
    assert get_env_name(as_env(argument)) == expected


def test_unknown_setting_raises_value_error():
    with pytest.raises(ValueError, match="Cannot make random"):
        as_env("random", state_count=3)
