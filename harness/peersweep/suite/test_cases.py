from collections.abc import Callable

from peersweep.model import Case

Verify = Callable[[Case], None]


def test_pair(pair: Case, verify: Verify) -> None:
    """One GPU acts on another's memory or, as the control, on its own."""
    verify(pair)


def test_group(group: Case, verify: Verify) -> None:
    """The first 1, 2, ... N GPUs work together."""
    verify(group)


def test_mistake(mistake: Case, verify: Verify) -> None:
    """A deliberate program mistake shows its symptom, and its cure passes."""
    verify(mistake)
