"""The public classes. Each names its arguments and state; `base` holds all that they share."""
