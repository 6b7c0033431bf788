"""An optimizer's step and state, apart from its class: plans, options, saving and the report."""
