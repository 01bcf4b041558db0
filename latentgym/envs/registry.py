"""The env ids, and their short names."""

from typing import Any

import gymnasium as gym

from latentgym.core.validation import as_choice
lazy from latentgym.envs.controlgym_plants import from_controlgym

CONTROLGYM_PLANTS = (
    "toy",
    *(f"ac{number}" for number in range(1, 11)),
    *("bdt1", "bdt2", "cbm", "cdp"),
    *(f"cm{number}" for number in range(1, 6)),
    *("dis1", "dis2", "dlr"),
    *(f"he{number}" for number in range(1, 7)),
    *("iss", "je1", "je2", "lah", "pas", "psm", "rea", "umv"),
)
LINEAR_PDES = ("convection_diffusion_reaction", "schrodinger", "wave")
NONLINEAR_PDES = (
    "allen_cahn",
    "burgers",
    "cahn_hilliard",
    "fisher",
    "ginzburg_landau",
    "korteweg_de_vries",
    "kuramoto_sivashinsky",
)
ENV_IDS = {
    "random": "latentgym/RandomLDS-v0",
    **{name: f"latentgym/{name}-v0" for name in (*CONTROLGYM_PLANTS, *LINEAR_PDES, *NONLINEAR_PDES)},
}
EPISODE_STEPS = 1000


def register_envs() -> None:
    """Register every id with Gymnasium. The entry points are strings, so this imports none of them."""
    _register_linear_env("latentgym/Linear-v0", "linear_env:LinearEnv", "make_linear_envs")
    _register_linear_env(ENV_IDS["random"], "random_system:make_random_env", "make_random_envs")
    for name in CONTROLGYM_PLANTS:
        _register_linear_env(ENV_IDS[name], "controlgym_plants:make_plant_env", "make_plant_envs", plant=name)
    for name in LINEAR_PDES:
        _register_linear_env(ENV_IDS[name], "controlgym_plants:make_pde_env", "make_pde_envs", pde=name)
    for name in NONLINEAR_PDES:  # each keeps the episode length over which its solver is stable
        gym.register(ENV_IDS[name], "latentgym.envs.controlgym_plants:make_pde_env", kwargs={"pde": name})


def as_env(env: gym.Env | str, **settings: Any) -> gym.Env:
    """Return an env from an instance, a short name such as "umv", a registered id, or `module:id`.

    Args:
        env: an instance is returned as it is, unless it is ControlGym's, which is converted.
        **settings: the arguments of `gym.make`, for a name or an id.

    Raises:
        ValueError: if the name is unknown, or the env does not accept `settings`.
    """
    if isinstance(env, gym.Env):
        # ControlGym's own envs return each observation one step late.
        return from_controlgym(env) if _is_controlgym_env(env.unwrapped) else env
    if not isinstance(env, str):
        raise ValueError(f"Expected a Gymnasium env or its name, not {type(env).__name__}.")
    is_id = env in gym.registry or ":" in env
    env_id = env if is_id else ENV_IDS[as_choice(env.lower(), "env", ENV_IDS)]
    try:
        return gym.make(env_id, **settings)
    except (TypeError, gym.error.Error) as error:
        raise ValueError(f"Cannot make {env} with the settings {settings}: {error}") from None


def get_env_name(env: gym.Env | str) -> str:
    """Return the label of `env` in tables: its short name, or else its id, or else the name of its class."""
    if not isinstance(env, str):
        spec = env.unwrapped.spec
        env = spec.id if spec else type(env.unwrapped).__name__
    return next((name for name, env_id in ENV_IDS.items() if env_id == env), env)


def _register_linear_env(env_id: str, entry_point: str, vector_factory: str, **kwargs: Any) -> None:
    """Register `env_id` with an `entry_point` in this package and a `vector_factory` in `vector_env`."""
    gym.register(
        env_id,
        f"latentgym.envs.{entry_point}",
        max_episode_steps=EPISODE_STEPS,
        vector_entry_point=f"latentgym.envs.vector_env:{vector_factory}",
        kwargs=kwargs,
    )


def _is_controlgym_env(env: object) -> bool:
    """Return whether the class of `env` derives from one of ControlGym's, without importing that package."""
    return any(base.__module__.startswith("controlgym.") for base in type(env).__mro__)
