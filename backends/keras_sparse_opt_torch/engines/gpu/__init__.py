"""The GPU kernel on torch: its engine, its launches, and the trial that comes before its use."""
