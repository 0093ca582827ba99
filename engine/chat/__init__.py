"""Conversations in, prompts out; and replies split into reasoning, text and tool calls."""
