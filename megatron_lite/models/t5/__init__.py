"""T5, T5 v1.1, mT5 and Flan-T5."""
