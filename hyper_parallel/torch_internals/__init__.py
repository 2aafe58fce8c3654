"""Every use of a private torch name, so that a new torch can break only this package."""
