"""What an optimizer keeps for each variable. `TableState` owns it, and all else goes through it."""
