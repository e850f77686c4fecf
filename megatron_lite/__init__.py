"""Small, fast 3D-parallel training in which the layout never changes the result."""
