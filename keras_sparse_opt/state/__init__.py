"""An optimizer's state for each variable, and the one way to move rows outside a step."""
