"""How a parameter describes its part of the unsplit model, and where its gradient goes."""
