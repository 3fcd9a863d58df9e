"""Batch files of version 0.1 name this path."""

from ecosched.worker import work

if __name__ == "__main__":
    work("far.runner")
