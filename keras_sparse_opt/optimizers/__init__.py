"""The public classes. Each names its arguments and its rule; `parts` does the rest."""
