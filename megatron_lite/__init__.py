"""Small, fast 3D-parallel training in which the layout never changes the result."""

import time

IMPORTED_AT = time.time()  # as near to the program's start as we can see
