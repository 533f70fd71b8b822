"""From a crash log to the errors in it, and to the checks that test them. Needs no GPU library."""

from peersweep.explain.explanation import Explanation, describe, read, to_json

__all__ = ["Explanation", "describe", "read", "to_json"]
