"""Keeps the gradient of a look-up in rows: `hooks` finds look-ups, and `redirect` their rows."""
