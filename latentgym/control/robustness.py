"""A control law on the plants that the data allow: the share of stable loops, and the margins."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import schur, solve_triangular

from latentgym.control.design import ControlProblem, Design, design_regulator, make_control_law
from latentgym.core.validation import Array, Indices
from latentgym.statespace.delays import Taps, append_delay_states
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import find_driven_subspace
from latentgym.statespace.regulator import LinearLaw
from latentgym.statespace.responses import compute_frequency_response
from latentgym.statespace.uncertainty import ModelError, ModelUncertainty, draw_errors

MIN_STABLE_SHARE = 0.95
MIN_HARMFUL_GROWTH = 2e-4  # per sample; slower growth is reported, but is not worth a costlier design
INPUT_SCALES = (1.0, 4.0, 0.25, 16.0, 256.0, 1 / 16, 4096.0, 1e6)  # the factors on the input weight that are tried
MAX_STACK_VALUES = 2**19
MAX_SAMPLE_COUNT = 100
MIN_SAMPLE_COUNT = 20
MAX_CHECK_WORK = 2e8  # sampled loops x their size cubed
SQUARINGS = 20
MARGIN_FREQUENCIES = 400


class Plants(NamedTuple):
    """A stack of plants of one order, with an input per tap. Each stands for `weight` of the distribution."""

    A: Array
    B: Array
    C: Array
    D: Array
    taps: Taps
    weight: float


class CheckedDesign(NamedTuple):
    design: Design
    adaptation: float
    stability_probability: float
    is_safe: bool
    growth: float = 0.0  # the mean rate at which the sampled loops diverge


class Margins(NamedTuple):
    """The disk margin at the plant's inputs: all may change at once by this factor either way, or by this phase."""

    gain: float
    phase_degrees: float


def sample_plants(
    problem: ControlProblem, model: InnovationModel, uncertainty: ModelUncertainty | None
) -> list[Plants]:
    """Return the plants of `sample_models`, if known. Disturbance modes are left out, as no loop can move them."""
    if uncertainty is None:
        return []
    loop_size = problem.model.order + model.core.order + 3 * len(model.C)
    count = int(np.clip(MAX_CHECK_WORK / loop_size**3, MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT))
    rng = np.random.default_rng(0)
    plants = []
    for draws in draw_errors(model, uncertainty, count, rng):
        stack_count = min(1 + len(draws.noise) * loop_size**2 // MAX_STACK_VALUES, len(draws.noise))
        for noise in np.array_split(draws.noise, stack_count):
            stack, noise_gain = _make_plants(problem, draws.model, draws.uncertainty.compute_changes(noise), 1 / count)
            if error := draws.uncertainty.model_error:
                stack = _add_model_error(stack, noise_gain, error, rng)
            plants.append(_absorb_long_lags(stack, problem.model.taps.register_lengths))
    return plants


def check_design(problem: ControlProblem, plants: list[Plants], input_scale: float, adaptation: float) -> CheckedDesign:
    """Return the design for that factor on the input weight. A heavier weight also slows the `adaptation`."""
    design, adaptation = design_regulator(problem, input_scale), adaptation / max(input_scale, 1) ** 0.25
    if not plants:
        return CheckedDesign(design, adaptation, np.nan, True)
    law = make_control_law(problem, design, adaptation, np.zeros(len(problem.model.C)))
    rates = [_compute_growth_rates(_close_loop(problem, law, each)[0]) for each in plants]

    def compute_share(limit: float) -> float:
        return round(sum(each.weight * int(np.sum(rate < limit)) for each, rate in zip(plants, rates, strict=True)), 9)

    safe_share = compute_share(MIN_HARMFUL_GROWTH if input_scale == 1 else 0.0)
    growth = sum(each.weight * float(rate.clip(0).sum()) for each, rate in zip(plants, rates, strict=True))
    return CheckedDesign(design, adaptation, compute_share(0.0), safe_share >= MIN_STABLE_SHARE, growth)


def choose_design(
    problem: ControlProblem, plants: list[Plants], adaptation: float, is_provisional: bool
) -> CheckedDesign:
    """Return the first safe design of `INPUT_SCALES`, or else the nominal one.

    A provisional design has to last only until a better model comes, so it is else the one that diverges slowest.
    """
    designs = []
    for scale in INPUT_SCALES:
        designs.append(check_design(problem, plants, scale, adaptation))
        if designs[-1].is_safe:
            return designs[-1]
    return min(designs, key=lambda each: each.growth) if is_provisional else designs[0]


def describe_missing_excitation(problem: ControlProblem, uncertainty: ModelUncertainty) -> str:
    model = problem.model
    omega = np.geomspace(1e-3, 3, 25) / (model.dt or 1)
    response = compute_frequency_response(model, uncertainty, omega)
    errors = np.linalg.norm(response.magnitude_std, axis=1)
    # An error matters where it is large beside the response, unless both are negligible.
    shares = errors / np.hypot(np.linalg.norm(response.mean, axis=1), 0.1 * np.median(np.abs(response.mean)) + 1e-300)
    index, channel = np.unravel_index(np.argmax(np.where(problem.manipulated, shares, 0.0)), shares.shape)
    return (
        f"The least known response is that to {model.input_names[channel]!r} near {omega[index]:.2g} "
        f"rad/{'s' if model.dt else 'sample'}: record longer, with more excitation there."
    )


def _compute_growth_rates(loops: Array) -> Array:
    """Return the log spectral radius of each loop, or a negative bound on it. Squaring is cheaper than eigenvalues."""
    rates, undecided, log_norms = np.empty(len(loops)), np.arange(len(loops)), np.zeros(len(loops))
    for squaring in range(SQUARINGS):
        loops = loops @ loops
        norms = np.sqrt(np.einsum("kij,kij->k", loops, loops)).clip(1e-300)
        rates[undecided], log_norms = (log_norms + np.log(norms)) / 2**squaring, 2 * log_norms + np.log(norms)
        is_open = (log_norms > 0) & (log_norms < 1e3)
        rates[undecided[~is_open]] = log_norms[~is_open] / 2 ** (squaring + 1)
        if not is_open.any():
            break
        loops, undecided, log_norms = (loops / norms[:, None, None])[is_open], undecided[is_open], log_norms[is_open]
    return rates


def compute_margins(problem: ControlProblem, law: LinearLaw) -> Margins:
    """Return the symmetric disk margin on the nominal plant (Seiler, Packard and Gahinet 2020)."""
    plants = _make_plants(problem, problem.model, None, 1.0)[0]
    loops, from_errors, to_actions = _close_loop(problem, law, plants)
    T, basis = schur(loops[0], output="complex")
    from_tap_error = basis.conj().T @ from_errors[0]
    to_action = to_actions[0] @ basis
    pole_angles = np.abs(np.angle(T.diagonal())) + 1e-9
    points = np.exp(1j * np.append(np.geomspace(1e-5, np.pi, MARGIN_FREQUENCIES), pole_angles))
    identity = np.eye(len(T))
    tap_responses = np.array(
        [to_action @ solve_triangular(z * identity - T, from_tap_error, check_finite=False) for z in points]
    )
    # An error in an input reaches the plant through all of that input's taps.
    responses = problem.model.taps.combine_responses(tap_responses, points)[..., problem.manipulated]
    gains = np.linalg.norm(responses + np.eye(len(to_action)) / 2, 2, axis=(1, 2))
    peak = max(0.5, float(gains.max()))
    return Margins(
        (2 * peak + 1) / (2 * peak - 1) if peak > 0.5 else np.inf, float(np.degrees(2 * np.arctan(0.5 / peak)))
    )


def _make_plants(
    problem: ControlProblem, model: InnovationModel, changes: Array | None, weight: float
) -> tuple[Plants, Array]:
    """Return the states of the core that the action reaches, once for each of the `changes`, if any; and their K."""
    core, n = model.core, model.core.order
    is_manipulated_tap = problem.manipulated[model.taps.channels]
    basis = find_driven_subspace(core.A, core.B[:, is_manipulated_tap])
    matrix = np.block([[core.A, core.B], [core.C, core.D]])[None]
    if changes is not None:
        matrix = matrix + changes[:, :, 1 : -len(core.C)]
    A, B, C, D = matrix[:, :n, :n], matrix[:, :n, n:], matrix[:, n:, :n], matrix[:, n:, n:]
    plants = Plants(basis.T @ A @ basis, basis.T @ B, C @ basis, D * core.D.any(axis=0), model.taps, weight)
    return plants, basis.T @ core.K


def _absorb_long_lags(plants: Plants, register_lengths: Indices) -> Plants:
    """Return `plants` with states of their own for the dead time beyond the controller's `register_lengths` (p,)."""
    channels, lags = plants.taps
    reachable_lags = np.minimum(lags, register_lengths[channels])
    if (reachable_lags == lags).all():
        return plants
    sources, source_indices = np.unique(np.column_stack([channels, reachable_lags]), axis=0, return_inverse=True)
    remaining = Taps(source_indices, lags - reachable_lags)
    matrices = [append_delay_states(A, B, remaining) for A, B in zip(plants.A, plants.B, strict=True)]
    A, B = (np.array(stack) for stack in zip(*matrices, strict=True))
    C = np.pad(plants.C, ((0, 0), (0, 0), (0, A.shape[1] - plants.A.shape[1])))
    return Plants(A, B, C, plants.D[..., remaining.first_indices], Taps(*sources.T), plants.weight)


def _add_model_error(plants: Plants, K: Array, error: ModelError, rng: np.random.Generator) -> Plants:
    """Return `plants`, each with further states for a draw of `error`."""
    (A, B, C, D, *_), (m, r), pole_count = plants, error.to_outputs.shape, len(error.poles)
    draws = error.mean + error.root @ rng.standard_normal((len(A), error.root.shape[1], r))
    draws = draws.reshape(len(A), pole_count, -1, r).mT.reshape(len(A), pole_count * r, -1)
    n, to_outputs = A.shape[1], np.tile(error.to_outputs, pole_count)
    C = np.concatenate([C, np.broadcast_to(to_outputs, (len(A), *to_outputs.shape))], axis=2)
    extended = np.pad(draws[..., -m:] @ C, ((0, 0), (n, 0), (0, 0)))
    extended[:, :n, :n], extended[:, :n, n:] = A, K @ to_outputs
    extended[:, n:, n:] += np.diag(np.repeat(error.poles, r))
    return plants._replace(A=extended, B=np.concatenate([B, draws[..., :-m] + draws[..., -m:] @ D], axis=1), C=C)


def _close_loop(problem: ControlProblem, law: LinearLaw, plants: Plants) -> tuple[Array, Array, Array]:
    """Return each loop's matrix on (x, s), the effect on (x, s) of an error at each tap, and the action.

    The plant's delayed inputs are the controller's own shift registers, which halves the size of the loop.
    """
    (A, B, C, D, taps, _), model, own = plants, problem.model, problem.manipulated
    n, size = A.shape[1], len(law.update)
    outputs, state = np.pad(C, ((0, 0), (0, 0), (0, size))), np.eye(size, n + size, n)
    action = law.action[:, :size] @ state + law.action[:, size:-1] @ outputs
    is_manipulated_tap = own[taps.channels]
    # The columns of `selection` are (delay states, u[t]). Disturbance inputs stay at their operating point.
    delay_states = state[model.core.order : model.order]
    sources = taps.locate_sources(model.taps.register_lengths)
    selection = np.eye(len(delay_states) + len(own))[sources[is_manipulated_tap]]
    from_delay_states, from_inputs = np.hsplit(selection, [len(delay_states)])
    tap_signals = from_delay_states @ delay_states + from_inputs[:, own] @ action
    from_error = np.concatenate([B, law.update[:, size:-1] @ D], axis=1)
    F = from_error[..., is_manipulated_tap] @ tap_signals
    F[:, :n, :n] += A
    F[:, n:] += law.update[:, size:-1] @ outputs + law.from_applied @ action
    F[:, n:, n:] += law.update[:, :size]
    return F, from_error, action
