"""Reading and writing the keys of a Hugging Face config.json that several families have."""
