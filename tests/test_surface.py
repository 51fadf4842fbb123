from tests.support import surface


def test_nothing_public_is_lost_or_added_unawares():
    recorded, current = surface.recorded(), surface.current()
    assert not recorded - current, "Programs rely on these: see docs/stability.md."
    assert not current - recorded, "To make these public for good, run: python -m tests.support.surface"
