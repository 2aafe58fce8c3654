"""Giving the device back between phases of a job."""
