"""The public classes. Each names its arguments and its rule, and `training/` does the rest."""
