from peersweep.model import Finding


def test_it_starts(troubles: list[Finding]) -> None:
    """Every GPU that was granted can be used, and an NVSwitch machine has all of its links."""
    assert not troubles, "\n".join(f"{trouble.verdict}: {trouble.summary}" for trouble in troubles)
