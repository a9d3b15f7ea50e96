"""Checks that a model computes on every mesh what it computes on one device."""

import importlib
from typing import TYPE_CHECKING, Any

from zoo.testing._family import assert_family_works
from zoo.testing._language import assert_language_model
from zoo.testing._mismatch import Mismatch
from zoo.testing._recipe import check_recipe as check_recipe
from zoo.testing._recipe import why_not_accumulate as why_not_accumulate
from zoo.testing._results import assert_same_outputs, assert_same_results
from zoo.testing._selftest import allowed_difference as allowed_difference
from zoo.testing._selftest import run_case as run_case
from zoo.testing._selftest import selftest_cases as selftest_cases
from zoo.testing._training import assert_same_training
from zoo.testing._weights import with_random_weights

if TYPE_CHECKING:
    from zoo.testing import strategies

__all__ = [
    "Mismatch",
    "assert_family_works",
    "assert_language_model",
    "assert_same_outputs",
    "assert_same_results",
    "assert_same_training",
    "strategies",
    "with_random_weights",
]


def __getattr__(name: str) -> Any:
    if name == "strategies":  # needs Hypothesis, which the assertions do not
        return importlib.import_module("zoo.testing.strategies")
    raise AttributeError(f"module 'zoo.testing' has no attribute {name!r}")
