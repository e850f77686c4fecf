"""Seeds as a function of names and positions, so that no generator's state is ever shared or saved."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Returns a different 64-bit seed for each combination of parts."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8], "little")
