"""Examples for supervised fine-tuning: plain pairs, chats and instruction tasks."""
