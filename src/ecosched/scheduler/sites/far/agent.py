"""Sites are asked by this path, since every version answers to it."""

from ecosched.worker import work

if __name__ == "__main__":
    work("far.agent")
