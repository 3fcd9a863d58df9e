"""Replaying the daemon's planner and forecaster over a grid's history."""
