"""Times jaxest and its peers in one run, checks that their answers agree, and prints Markdown tables."""

import argparse
import os
import platform
from importlib.metadata import version

import jax

from bench import (
    bootstrap,
    calibration,
    features,
    fitting,
    inference,
    lasso,
    mixed,
    mixture,
    moments,
    networks,
    nist,
    regressions,
    scale,
    simulation,
)

SECTIONS = {
    "bootstrap": bootstrap.run,
    "statistic": simulation.run_statistics,
    "study": simulation.run_studies,
    "device": scale.run_devices,
    "memory": scale.run_memory,
    "growth": scale.run_growth,
    "fit": fitting.run_fits,
    "script": fitting.run_scripts,
    "profile": inference.run_profiles,
    "sandwich": inference.run_sandwiches,
    "gmm": moments.run_gmm,
    "pipeline": moments.run_pipelines,
    "mixed": mixed.run,
    "mixture": mixture.run,
    "lasso": lasso.run,
    "regress": regressions.run,
    "scaling": regressions.run_scaling,
    "feature": features.run,
    "training": networks.run_training,
    "diagonal": networks.run_diagonals,
    "nist": nist.run,
    "calibration": calibration.run,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="sections to run")
    parser.add_argument(
        "--data", nargs="+", default=[], help="only the cases whose names contain one of these"
    )
    parser.add_argument(
        "--replicates", type=int, default=10_000, help="of each bootstrap or study (default 10,000)"
    )
    options = parser.parse_args()

    jax.config.update("jax_enable_x64", True)  # for the hand-written peer
    libraries = ", ".join(
        f"{name} {version(name)}"
        for name in ("jaxest", "jax", "statsmodels", "iminuit", "delicatessen", "scikit-learn", "numpy")
    )
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    device = jax.devices()[0].device_kind
    print(f"{libraries}; Python {platform.python_version()}; {cores}; on {device}")
    for name in options.only:
        SECTIONS[name](options)


main()
