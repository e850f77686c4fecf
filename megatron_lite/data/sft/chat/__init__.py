"""Chats: from records to messages, through a template, to text with the assistant's turns marked."""
