"""Makes conditional bounds of an env's linear constraints."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Info, Step
from mask_tools.adapters.polytope import EmptySet, Polytope, least_terms
from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_array
from mask_tools.reading.bounds import cast_inside, has_bounds, parse_bounds
from mask_tools.reading.part_sources import find_sources, first_bounds, method_of, required_parameters
from mask_tools.reading.parts import Parts
from mask_tools.reading.places import attribute

KEYS = ("A_ub", "b_ub", "A_eq", "b_eq")


def read_rows(given: Mapping[str, Any], kind: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A (rows, size) and b (rows,), for the `kind` "ub" or "eq". One row may come without its outer brackets."""
    raw_a, raw_b = given.get(f"A_{kind}"), given.get(f"b_{kind}")
    if raw_a is None and raw_b is None:
        return np.zeros((0, size)), np.zeros(0)
    try:
        a = as_array(raw_a.toarray() if hasattr(raw_a, "toarray") else raw_a).astype(float)  # type: ignore[union-attr]
        a, b = np.atleast_2d(a) if a.size else np.zeros((0, size)), as_array(raw_b).astype(float).ravel()
        if a.shape == (len(b), size) and np.isfinite(a).all() and np.isfinite(b).all():
            return a, b
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"action_constraints() must give finite numbers, A_{kind} of shape (rows, {size}) and b_{kind} of shape "
        f"(rows,), not {raw_a!r:.200} and {raw_b!r:.200}"
    )


class LinearConstraints(gym.Wrapper):
    """Turns an env's `action_constraints()` into conditional bounds, which extras/ppo_bounded.py obeys.

    That method gives a dict of A_ub, b_ub, A_eq and b_eq, as `scipy.optimize.linprog` names them, with a column for
    each entry of the action's Box parts. If it takes an argument, that is the tuple of the parts before the first Box.
    The new action is a Tuple of the env's parts, in which each entry of a Box is a part of its own.

    The env's own masks and bounds hold as well. `mask_source` and `bounds_source` are like the flags of those names,
    except that the Box's own bounds count if no others are found.
    """

    action_constraints = None  # hides the env's, which a script would refuse to leave unread

    def __init__(self, env: gym.Env, mask_source: str = "auto", bounds_source: str = "auto") -> None:
        self.constraints = attribute(env, "action_constraints")
        if not (callable(self.constraints) and Parts(env.action_space).boxes):
            raise TypeError(
                "LinearConstraints needs an env with action_constraints() and a Box of floats in its action"
            )
        super().__init__(env)
        self.parts = Parts(env.action_space)
        self.first = self.parts.parts.index(self.parts.boxes[0])  # how many parts come before the amounts
        self.takes_prefix = bool(required_parameters(self.constraints))
        if self.takes_prefix and self.first == 0:
            raise ValueError(f"action_constraints takes a prefix, but no part precedes the Box in {env.action_space}")
        self.wanted = mask_source, bounds_source
        self.source = ""

        self.owners: list[int] = []  # for each of our parts, the number of the env's
        ours: list[spaces.Space] = []
        for number, part in enumerate(self.parts.parts):
            # In float64, since an amount that was rounded could leave the later ones no room.
            sides = [] if part.actions else zip(part.space.low.ravel().tolist(), part.space.high.ravel().tolist())
            ours += [spaces.Box(low, high, (1,), np.float64) for low, high in sides] or [part.space]
            self.owners += [number] * (len(ours) - len(self.owners))
        self.action_space = spaces.Tuple(ours)
        self.amounts_at = [k for k, number in enumerate(self.owners) if not self.parts.parts[number].actions]
        self.dtype = min((part.space.dtype for part in self.parts.boxes), key=lambda dtype: dtype.itemsize)
        # More than the cast to that dtype, and the env's own sums in it, can add to a row.
        self.rounding = max((len(self.amounts_at) + 2) * np.finfo(self.dtype).eps.item(), 1e-9)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self.obs, self.info = self.env.reset(seed=seed, options=options)
        self.polytopes: dict[bytes, Polytope] = {}  # of this state, by the parts before the amounts
        if not self.source:
            mask, bounds = self.wanted
            bounds = "none" if bounds == "auto" and not has_bounds(self.env, self.obs, self.info) else bounds
            self.source = find_sources(self.parts, self.env, self.obs, self.info, mask, bounds, finite=False)
        return self.obs, self.info

    def step(self, action: tuple) -> Step:
        self.obs, reward, terminated, truncated, self.info = self.env.step(self.parts.joined(self.own_parts(action)))
        self.polytopes = {}
        return self.obs, reward, terminated, truncated, self.info

    def own_parts(self, ours: tuple) -> list[Any]:
        """The env's parts that `ours` hold in full."""
        values: list[Any] = []
        start = 0
        for part in self.parts.parts:
            end = start + (1 if part.actions else part.size)
            if end > len(ours):
                break
            own = ours[start] if part.actions else np.array(ours[start:end], part.space.dtype).reshape(part.space.shape)
            values.append(own)
            start = end
        return values

    def conditional_action_mask(self, prefix: tuple) -> Any:
        """The mask of a discrete part. For an amount, the (low, high) within which all the constraints can be met."""
        k = len(prefix)
        part = self.parts.parts[self.owners[k]]
        is_conditional = " and " not in self.source
        if part.actions:
            return self.ask_env(prefix) if is_conditional else self.flat_bounds()[1, part.columns] > 0
        key = b"".join(np.asarray(choice).tobytes() for choice in prefix[: self.first])
        amounts = np.array([prefix[i] for i in self.amounts_at if i < k], float).ravel()
        try:
            if key not in self.polytopes:
                self.polytopes[key] = self.polytope(tuple(prefix[: self.first]))
            low, high = self.polytopes[key].interval(amounts)
        except EmptySet:
            raise self.refusal("allow no action", prefix) from None
        if is_conditional and part is not self.parts.boxes[0]:  # bounds that were not known when the amounts began
            own = self.castable(parse_bounds(self.ask_env(prefix), part.space, finite=False))
            least, most = own[:, k - self.owners.index(self.owners[k])]
            if max(low, least) - min(high, most) > self.rounding * self.polytopes[key].sizes[len(amounts)]:
                raise self.refusal("and conditional_action_mask together allow no action", prefix)
            low, high = np.clip([low, high], least, most).tolist()
        return low, high

    def ask_env(self, prefix: tuple) -> Any:
        return method_of(self.env, self.source)(tuple(self.own_parts(prefix)))

    def flat_bounds(self) -> np.ndarray:
        return first_bounds(self.parts, self.source, self.env, self.obs, self.info, finite=False)

    def castable(self, bounds: np.ndarray) -> np.ndarray:
        """Bounds (2, size) moved inwards to values of the env's dtype, so that no cast steps over them."""
        return np.array([cast_inside(side, bounds, self.dtype) for side in bounds], float)

    def box_bounds(self, prefix: tuple) -> np.ndarray:
        """(2, amounts), which may be infinite."""
        if " and " in self.source:
            return self.flat_bounds()[:, self.parts.is_amount]
        first, *others = self.parts.boxes
        own = [parse_bounds((None, None), part.space, finite=False) for part in others]
        return np.hstack([parse_bounds(self.ask_env(prefix), first.space, finite=False), *own])

    def polytope(self, prefix: tuple) -> Polytope:
        given = self.constraints(prefix) if self.takes_prefix else self.constraints()
        if not isinstance(given, Mapping) or set(given) - set(KEYS):
            raise InputError(f"action_constraints() must give a dict with only the keys {KEYS}, not {given!r:.200}")
        (a_ub, b_ub), (a_eq, b_eq) = (read_rows(given, kind, len(self.amounts_at)) for kind in ("ub", "eq"))
        a, b = np.concatenate([a_ub, a_eq, -a_eq]), np.concatenate([b_ub, b_eq, -b_eq])
        bounds = self.castable(self.box_bounds(prefix))
        try:
            polytope = Polytope(a, b, bounds, len(b_eq))
        except EmptySet:  # perhaps only by rounding, as with ten shares of at least float32(0.1)
            polytope = Polytope(a, b + self.rounding * np.abs(b), bounds, len(b_eq))
        if not np.isfinite(polytope.extent).all():
            unbounded = np.flatnonzero(~np.isfinite(polytope.extent).all(0)).tolist()
            raise self.refusal(f"and the Box leave the amounts {unbounded} unbounded", prefix)
        # The terms of a row that is met sum to at most this in size.
        sizes = np.abs(b) - 2 * least_terms(a, *polytope.extent).clip(max=0).sum(1)
        polytope.tighten(self.rounding * sizes * (np.arange(len(b)) < len(b_ub)))
        return polytope

    def refusal(self, what: str, prefix: tuple) -> InputError:
        after = f", after the choices {prefix}" if prefix else ""
        given = self.constraints(prefix[: self.first]) if self.takes_prefix else self.constraints()
        return InputError(
            f"action_constraints() {what} in the state with the observation {self.obs!r:.300}{after}: {given!r:.500}"
        )
