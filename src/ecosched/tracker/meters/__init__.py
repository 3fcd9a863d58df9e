"""Sensors and models of what a process tree draws."""
