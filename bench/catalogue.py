"""From a name on the command line to a suite, alike in every process."""

import re

from bench import tuning
from bench.suite import Suite, find_suites

SHAPE = re.compile(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8}){2,3}")


def named_suite(package: str, name: str) -> Suite | None:
    """One of the package's suites, or a product of the user's own shape; either may be autotuned."""
    if name.endswith(tuning.SUFFIX):
        suite = named_suite(package, name.removesuffix(tuning.SUFFIX))
        return suite and tuning.autotuned(suite)
    if SHAPE.fullmatch(name):
        from bench.suites.gemm import product

        return Suite(name, "`x @ W.T` in bf16 at M×N×K.", [product(tuple(map(int, name.split("x"))))])
    return find_suites(package).get(name)
