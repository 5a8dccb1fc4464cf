"""TRANSITIONAL: import these from the modules named here."""

from ringfence.backends.box import Sample
from ringfence.backends.driver import LEVELS, Finding
from ringfence.backends.driver import Driver as Backend
from ringfence.plan.network_config import NO_NEEDS, Needs

__all__ = ["LEVELS", "NO_NEEDS", "Backend", "Finding", "Needs", "Sample"]
