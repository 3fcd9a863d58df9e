"""Code that runs inside the user's Python processes, to report progress and pause between steps.

- It uses only the standard library of Python 3.8, and only relative imports: the job's
  environment need not have ecosched.
- It never changes what the job computes, never calls the job's code from its own thread, and
  never raises into it.
- It talks to the supervisor through files in the folder that `ECOSCHED_HOOK` names.

`looker` is a thread that reads the `stack` a few times a second. A running loop's iterator is out
of reach, so `loops` and `iterables` work from `sources` and `values`, and `following` judges the
code that lies `ahead`. `libraries` and `frameworks` know what the stack cannot tell.
"""
