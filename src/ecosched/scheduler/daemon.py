"""Never imported, since the package of this name wins.

A daemon of version 0.1 replaces itself when this file changes, but not when it is gone.
"""
