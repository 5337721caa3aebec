"""Conversations: their layouts, templates and targets, and the answers that a model writes."""
