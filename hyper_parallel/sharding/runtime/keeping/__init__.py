"""Keeping gathered weights for later forwards. See Note [Keeping weights]."""
