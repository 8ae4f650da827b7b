"""Does what a BuildPlan says, one stage at a time."""
