"""One step of an optimizer, its options, and the report on what it cost."""
