"""Turns the ranks' events into notebook or terminal output."""
