"""What is in the snapshot has been promised to users. Lines may be added, or gain options."""

from tests.interface import listing


def test_the_public_interface_is_that_of_the_snapshot():
    now, promised = listing.lines(), listing.SNAPSHOT.read_text().splitlines()
    assert now == promised, "if nothing is taken away, run: python -m tests.interface.listing"
