"""One interface to Hugging Face and SentencePiece tokenizers, and their settings."""
