"""NIST's 27 certified nonlinear regressions, from both starts, beside SciPy's `least_squares`.

The files are not in the project. Set NIST_DIR to a folder that holds them, from NIST's Statistical Reference
Datasets.
"""

import os
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import jaxest as jx
from bench.timing import heading, row, seconds, timed

FOLDER = Path(os.environ.get("NIST_DIR", Path(__file__).parents[2] / "shared" / "reference" / "nist"))


def _rise(m, b, x):
    return b[0] * (1 - m.exp(-b[1] * x))


def _decay(m, b, x):
    return m.exp(-b[0] * x) / (b[1] + b[2] * x)


def _peaks(m, b, x):
    return b[0] * m.exp(-b[1] * x) + sum(b[i] * m.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))


def _exponentials(m, b, x):
    return sum(b[i] * m.exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(m, b, x):
    degree = len(b) // 2
    return m.polyval(b[: degree + 1][::-1], x) / (1 + x * m.polyval(b[degree + 1 :][::-1], x))


def _cycles(m, b, x):
    waves = [(12, b[1], b[2]), b[3:6], b[6:9]]
    return b[0] + sum(
        c * m.cos(2 * m.pi * x / period) + s * m.sin(2 * m.pi * x / period) for period, c, s in waves
    )


# Each takes NumPy or jax.numpy, the parameters and the predictors.
MEANS = {
    "Bennett5": lambda m, b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _rise,
    "Chwirut1": _decay,
    "Chwirut2": _decay,
    "DanWood": lambda m, b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda m, b, x: b[0] / b[1] * m.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _peaks),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], _rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], _exponentials),
    "MGH09": lambda m, b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda m, b, x: b[0] * m.exp(b[1] / (x + b[2])),
    "MGH17": lambda m, b, x: b[0] + b[1] * m.exp(-x * b[3]) + b[2] * m.exp(-x * b[4]),
    "Misra1a": _rise,
    "Misra1b": lambda m, b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda m, b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda m, b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda m, b, x, z: b[0] - b[1] * x * m.exp(-b[2] * z),
    "Rat42": lambda m, b, x: b[0] / (1 + m.exp(b[1] - b[2] * x)),
    "Rat43": lambda m, b, x: b[0] / (1 + m.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda m, b, x: b[0] - b[1] * x - m.arctan(b[2] / (x - b[3])) / m.pi,
}


class Problem(NamedTuple):
    name: str
    start: np.ndarray
    estimate: np.ndarray
    se: np.ndarray
    y: np.ndarray
    x: np.ndarray

    @classmethod
    def read(cls, name, start):
        lines = (FOLDER / f"{name}.dat").read_text().splitlines()
        figures = np.loadtxt([line.split("=")[1] for line in lines[40:60] if line.strip()[:1] == "b"]).T
        data = np.loadtxt(lines[60:])
        return cls(
            name,
            figures[start],
            *figures[2:],
            np.log(data[:, 0]) if name == "Nelson" else data[:, 0],
            data[:, 1:],
        )

    def ours(self):
        data = {"y": self.y, "x": self.x}
        fit = jx.nls(
            lambda b, row: MEANS[self.name](jnp, b, *row["x"]), self.start, data, response="y", throw=False
        )
        return fit.params, fit.se

    def scipys(self, **options):
        with np.errstate(all="ignore"):
            fit = least_squares(lambda b: MEANS[self.name](np, b, *self.x.T) - self.y, self.start, **options)
            variance = 2 * fit.cost / (len(self.y) - len(self.start))
            return fit.x, (variance * (np.linalg.pinv(fit.jac, rcond=0) ** 2).sum(1)) ** 0.5

    def is_solved(self, estimate, se):
        """Six digits of the estimates and four of the errors, but for Lanczos1's, which are rounding."""
        errors_agree = self.name == "Lanczos1" or np.allclose(se, self.se, rtol=1e-4, atol=0)
        return errors_agree and np.allclose(estimate, self.estimate, rtol=1e-6, atol=0)


def run(options):
    if not FOLDER.is_dir():
        print("\nNIST's problems are skipped: set NIST_DIR.")
        return
    heading("NIST's nonlinear regressions", "solver", "solved, of 54", "warm, in all")
    tight = {
        "xtol": 1e-15,
        "ftol": 1e-15,
        "gtol": 1e-15,
        "jac": "3-point",
        "x_scale": "jac",
        "max_nfev": 10_000,
    }
    problems = [Problem.read(name, start) for name in MEANS for start in (0, 1)]
    solvers = {
        "`jx.nls`, no options": Problem.ours,
        "SciPy's `least_squares`, no options": Problem.scipys,
        "the same, scaled, with tolerances of 1e-15 and central differences": lambda p: p.scipys(**tight),
    }
    for name, solver in solvers.items():
        solved = sum(problem.is_solved(*solver(problem)) for problem in problems)
        row(name, solved, seconds(timed(lambda solver=solver: list(map(solver, problems)))[0]))
