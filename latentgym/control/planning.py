"""Plans the moves of an MPC in two steps: a rest point within the limits, and then the trajectory to it."""

import numpy as np

from latentgym.control.output_limits import LimitDesign, find_usable_rows
from latentgym.control.projection import Projection, Rows, join_rows, make_rows, select_rows
from latentgym.core.validation import Array, Limits

MIN_REST_EFFECT = 1e-6  # of a held move on an input at rest, relative to its first effect; an integrator's is zero


class Planner:
    """Finds the action nearest to the law of `limits.design` that keeps the limits."""

    def __init__(self, limits: LimitDesign, action_limit: Limits, rate_limit: Limits, output_limit: Limits) -> None:
        problem = limits.design.problem
        predictions = limits.predictions
        model = problem.model
        layout = problem.layout
        action_bounds = np.subtract(action_limit, model.u_offset[problem.manipulated])
        output_rows, rest_rows = limits.make_output_rows(*np.subtract(output_limit, model.y_offset))
        self._to_departure = predictions.to_departure
        self._to_action = limits.design.action
        self._layout = layout

        move_count = output_rows.from_moves.shape[1]
        inputs = predictions.inputs[: move_count // len(self._to_departure)]
        previous = np.pad(problem.select(layout.previous), ((0, 0), (move_count, 0)))
        rows = join_rows(
            make_rows(inputs, layout.size, action_bounds),
            make_rows(np.diff(inputs, axis=0, prepend=previous[None]), layout.size, rate_limit),
            output_rows,
        )
        is_usable = find_usable_rows(rows)
        self._path = Projection(select_rows(rows, is_usable)) if is_usable.any() else None
        if self._path:
            outputs = np.tile(np.eye(len(model.C)), (len(predictions.outputs), 1))
            row_outputs = np.pad(outputs, ((len(is_usable) - len(outputs), 0), (0, 0)))
            self._from_tolerance = self._path.to_margins(row_outputs[is_usable])

        rest_rows = select_rows(rest_rows, find_usable_rows(rest_rows))
        self._rest: Projection | None = None
        if len(rest_rows.slack):
            rows = join_rows(rest_rows, self._make_rest_input_rows(limits, action_bounds))
            self._rest = Projection(rows)
            self._rest_floors = np.tile(np.where(rows.slack > 0, -np.inf, 0.0), 2)

    def plan_action(self, signal: Array, preferred_moves: Array | None, tolerance: Array | None) -> Array:
        """Return the deviation (p,) of the action.

        Args:
            signal: on which the law acts.
            preferred_moves: the moves that are best without limits; None for zeros.
            tolerance: (m,) by which each output may pass its limit along the horizon; None for none.
        """
        if self._rest:
            # The floors widen the input limits to the present rest point: moving the target for an input alone would
            # make the feedback pull that input off its limit.
            held_move = self._rest.solve(np.maximum(self._rest.compute_margins(signal), self._rest_floors))
            if held_move is not None:
                signal = signal.copy()
                signal[self._layout.offset] += self._to_departure.dot(held_move)
                signal[self._layout.slope] = 0.0  # a target at a limit does not move with the set point
        action: Array = self._to_action.dot(signal)
        p = len(action)
        if preferred_moves is not None:
            action += self._to_departure.dot(preferred_moves[:p])
        if self._path:
            margins = self._path.compute_margins(signal, preferred_moves)
            if tolerance is not None:
                margins += self._from_tolerance.dot(tolerance)
            if (moves := self._path.solve(margins)) is not None:
                action += self._to_departure.dot(moves[:p])
        return action

    def _make_rest_input_rows(self, limits: LimitDesign, action_bounds: Array) -> Rows:
        rows = make_rows(limits.predictions.rest_inputs[None], limits.design.problem.layout.size, action_bounds)
        effects = np.linalg.norm(rows.from_moves, axis=1) / np.linalg.norm(self._to_departure, axis=1)
        return select_rows(rows, find_usable_rows(rows) & (effects > MIN_REST_EFFECT))
