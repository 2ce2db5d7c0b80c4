"""Three linear MPC problems, their closed-loop scenario, and the exactly solved controller.

At each step, with e = x - (the set point, an equilibrium), the controller minimises
    sum(e[k]' Q e[k] + u[k]' R u[k] for k < N) + e[N]' P e[N],    P from the Riccati equation,
subject to |u[k]| <= u_max and |x[k + 1]| <= x_max. The plant is the model, and there is no noise.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag, expm, solve_discrete_are
from scipy.optimize import nnls

import trimtab.codegen as tt
from trimtab.blocks import Mpc, PlantModel

HOLDS, HOLD = 8, 50  # set points in a run, and samples for each
MAX_COST_RATIO, MAX_VIOLATION = 1.01, 0.01  # in every run that passes
SCORED_SEEDS = range(1000, 1020)  # settings are chosen, and networks trained, on others


@dataclass
class Problem:
    A: np.ndarray
    B: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    N: int
    u_max: float
    x_max: dict[int, float]  # by the state's index
    reach: dict[int, float]  # the states that take a set point, and its largest size
    _exact_costs: dict[int, float] = field(default_factory=dict)  # by seed

    @cached_property
    def P(self):
        return solve_discrete_are(self.A, self.B, self.Q, self.R)

    @cached_property
    def K(self):
        return np.linalg.solve(self.R + self.B.T @ self.P @ self.B, self.B.T @ self.P @ self.A)

    @cached_property
    def condensed(self):
        """H, F, G, E, limits: minimise U'HU / 2 + U'Fe subject to |GU + Ex| <= limits. Input rows come first."""
        (nx, nu), N = self.B.shape, self.N
        powers = [np.linalg.matrix_power(self.A, k) for k in range(N + 1)]
        free = np.vstack(powers[1:])
        forced = np.block([[powers[abs(k - j)] @ self.B * (j <= k) for j in range(N)] for k in range(N)])
        weighted = forced.T @ block_diag(*[self.Q] * (N - 1), self.P)
        rows = [k * nx + i for i in self.x_max for k in range(N)]
        G, E = np.vstack([np.eye(N * nu), forced[rows]]), np.vstack([np.zeros((N * nu, nx)), free[rows]])
        limits = np.r_[np.full(N * nu, self.u_max), np.repeat(list(self.x_max.values()), N)]
        return weighted @ forced + np.kron(np.eye(N), self.R), weighted @ free, G, E, limits

    def exact(self, x, target):
        """The first input of the optimal plan, by Lawson and Hanson's least-distance method."""
        H, F, G, E, limits = self.condensed
        root, plan = np.linalg.inv(np.linalg.cholesky(H)).T, -np.linalg.solve(H, F @ (x - target))
        used = G @ plan + E @ x
        stacked = np.c_[np.vstack([-G @ root, G @ root]), np.r_[used - limits, -used - limits] - 1e-9].T
        last = np.eye(len(stacked))[-1]
        residual = stacked @ nnls(stacked, last, maxiter=10_000)[0] - last
        if residual[-1] > -1e-12:
            raise ValueError("no plan keeps to the limits")
        return (plan - root @ residual[:-1] / residual[-1])[: len(self.R)]

    def clipped_lqr(self, x, target):
        return np.clip(self.K @ (target - x), -self.u_max, self.u_max)

    def targets(self, seed):
        """Random steps from rest at zero. A third of them are at the full reach."""
        share = np.random.default_rng(seed).uniform(-1.5, 1.5, (HOLDS, len(self.reach))).clip(-1, 1)
        points = np.zeros((HOLDS, len(self.A)))
        points[:, list(self.reach)] = share * list(self.reach.values())
        return np.repeat(points, HOLD, axis=0)

    def run(self, controller, seed=0):
        """The cost of `controller(x, target)` in closed loop, and its worst excess as a share of a state's limit."""
        x, cost, violation = np.zeros(len(self.A)), 0.0, 0.0
        for target in self.targets(seed):
            u = np.clip(controller(x, target), -self.u_max, self.u_max)
            cost += (x - target) @ self.Q @ (x - target) + u @ self.R @ u
            x = self.A @ x + self.B @ u
            violation = max([violation, *(abs(x[i]) / limit - 1 for i, limit in self.x_max.items())])
        return cost, violation

    @cached_property
    def record(self):
        """Rows of the state and the set points under the exact controller, in runs that are not scored."""
        rows = []
        for seed in range(3):
            self.run(lambda x, target: rows.append([*x, *target[list(self.reach)]]) or self.exact(x, target), seed)
        return np.array(rows)

    def score(self, start, seeds=SCORED_SEEDS):
        """The worst cost over the exact controller's, and the worst violation. `start()` gives a fresh controller."""
        costs, violations = np.transpose([self.run(start(), seed) for seed in seeds])
        for seed in set(seeds) - set(self._exact_costs):
            self._exact_costs[seed] = self.run(self.exact, seed)[0]
        return float(np.max(costs / [self._exact_costs[seed] for seed in seeds])), float(np.max(violations))


def passes(cost_ratio, violation):
    return cost_ratio <= MAX_COST_RATIO and violation <= MAX_VIOLATION


def plant_of(problem):
    """Each state's range is half as wide again as what the exact controller makes of it."""
    bound = 1.5 * np.abs(problem.record[:, : len(problem.A)]).max(axis=0)
    x = tt.input("x", len(bound), low=-bound, high=bound)
    u = tt.input("u", len(problem.R), low=-problem.u_max, high=problem.u_max)
    return PlantModel(tt.program([x, u], {"next": problem.A @ x + problem.B @ u}), feedback={"x": "next"})


def settings_of(problem):
    """The same problem for `with_mpc`, whose `step` then takes x and the set points of `reach`."""
    return Mpc(
        track=[f"x[{i}]" for i in problem.reach],
        limits={f"x[{i}]": (-limit, limit) for i, limit in problem.x_max.items()},
        horizon=problem.N,
        moves=problem.N,
        weights=problem.Q.diagonal(),
        change_penalty=0,
        command_penalty=problem.R.diagonal(),
        offset_gain=0,
    )


def sampled(A, B, period):
    n, m = np.shape(B)
    both = expm(np.vstack([np.c_[A, B], np.zeros((m, n + m))]) * period)
    return both[:n, :n], both[:n, n:]


def servo():
    """A double integrator at 10 Hz: position and speed, with limits on acceleration and speed."""
    A, B = sampled([[0, 1], [0, 0]], [[0], [1]], 0.1)
    return Problem(A, B, np.diag([10.0, 0.1]), np.diag([0.1]), 10, 1.0, {1: 1.0}, {0: 1.5})


def cartpole(M=0.5, m=0.2, b=0.1, J=0.006, arm=0.3, g=9.8):
    """The Michigan control tutorials' pendulum at 20 Hz: position, speed, angle and rate; a force; a 1 m track."""
    inertia, det = J + m * arm**2, J * (M + m) + M * m * arm**2
    A = [
        [0, 1, 0, 0],
        [0, -inertia * b / det, m * m * g * arm**2 / det, 0],
        [0, 0, 0, 1],
        [0, -m * arm * b / det, m * g * arm * (M + m) / det, 0],
    ]
    A, B = sampled(A, [[0], [inertia / det], [0], [m * arm / det]], 0.05)
    return Problem(A, B, np.diag([20.0, 1, 10, 0.1]), np.diag([0.1]), 20, 3.0, {0: 0.5}, {0: 0.48})


def quadrotor(m=0.5, J=(2.32e-3, 2.32e-3, 4e-3), arm=0.175, drag=0.0245, g=9.81):
    """A hovering Hummingbird at 20 Hz: position, angles, velocity and rates; four thrusts, as shares of hover's."""
    A, B = np.eye(12, k=6), np.zeros((12, 4))
    A[6, 4], A[7, 3] = g, -g
    mixer = np.array([[1, 1, 1, 1], [0, arm, 0, -arm], [-arm, 0, arm, 0], [drag, -drag, drag, -drag]])
    B[8:] = mixer * (m * g / 4) / np.c_[[m, *J]]
    Q = np.diag([100.0, 100, 100, 4, 4, 40, 4, 4, 4, 0.2, 0.2, 1])
    return Problem(*sampled(A, B, 0.05), Q, 4 * np.eye(4), 10, 0.5, {}, {0: 0.5, 1: 0.5, 2: 0.5, 5: 0.5})


PROBLEMS = {"servo": servo(), "cartpole": cartpole(), "quadrotor": quadrotor()}
