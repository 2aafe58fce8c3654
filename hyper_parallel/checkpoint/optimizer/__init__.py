"""An optimizer's state: its forms, reading it, and loading it."""
