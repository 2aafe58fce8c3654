"""Units, their parameters, and the scheduler that gathers and reduces them."""
