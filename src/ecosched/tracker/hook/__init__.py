"""Code that runs inside the user's Python processes, to report progress and pause between steps.

- It uses only the standard library of Python 3.8, and only relative imports: the job's
  environment need not have ecosched.
- It never changes what the job computes, and never raises into it.
- It talks to the supervisor through files in the folder that `ECOSCHED_HOOK` names.
"""
