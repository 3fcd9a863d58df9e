"""A job that does seeded things to the files around it, and prints how each went."""

import os
import random
import shutil
import sys
import zlib

NAMES = ("a", "b.py", "big", "huge", "dir", "dir/a", "dir/big", "dir/sub", "dir/sub/c", "new")
NAMES += ("new/a", "link", "twin", "empty", "empty/x")


def populate(folder, large_bytes):
    for name in ("dir/sub", "empty"):
        os.makedirs(f"{folder}/{name}")
    for name in ("a", "b.py", "dir/a", "dir/sub/c", "big", "huge", "dir/big"):
        with open(f"{folder}/{name}", "w") as file:
            file.write(f"{name}\n")
            if name.endswith(("big", "huge")):
                file.truncate(large_bytes)
    os.symlink("dir/big", f"{folder}/link")
    os.link(f"{folder}/a", f"{folder}/twin")


def act(chance, large_bytes):
    one, other, text = chance.choice(NAMES), chance.choice(NAMES), f"{chance.random()}\n"

    def write(mode, name=one):
        with open(name, mode) as file:
            file.write(text)

    def read():
        with open(one, "rb") as file:
            print(zlib.crc32(file.read()))

    actions = {
        "write": lambda: write("w"),
        "append": lambda: write("a"),
        "patch": lambda: write("r+"),
        "grow": lambda: os.truncate(one, large_bytes + 1),
        "save": lambda: (write("w", "tmp"), os.replace("tmp", one)),
        "rename": lambda: os.rename(one, other),
        "rotate": lambda: (os.rename(one, other), write("w")),
        "link": lambda: os.link(one, other, follow_symlinks=False),
        "symlink": lambda: os.symlink(os.path.relpath(one, os.path.dirname(other) or "."), other),
        "copy": lambda: shutil.copy2(one, other, follow_symlinks=False),
        "unlink": lambda: os.unlink(one),
        "rmtree": lambda: shutil.rmtree(one),
        "mkdir": lambda: os.mkdir(one),
        "chmod": lambda: os.chmod(one, 0o750),
        "read": read,
    }
    name, top = chance.choice(list(actions)), os.getcwd() + "/"
    if not all(os.path.realpath(path).startswith(top) for path in (one, other)):
        return  # by a link that a rename has turned outwards
    try:
        actions[name]()
        print(name, one, other)
    except OSError as error:
        print(name, one, other, error.errno)


def main(seed, large_bytes, count=40):
    chance = random.Random(seed)
    for _ in range(count):
        act(chance, large_bytes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
