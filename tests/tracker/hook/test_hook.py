"""The hook, as far as it goes without a training library. test_frameworks.py has the rest."""

import json
import random
import subprocess
import sys
import textwrap

import pytest

from ecosched.tracker.hook import loops
from ecosched.tracker.hook.positions import of_plain_loop
from ecosched.tracker.hook.values import length_of
from ecosched.tracker.progress.hook_folder import HookFolder, HookProgress, without_hook
from ecosched.tracker.progress.pilot import StopRule, extrapolate


def positions(tmp_path, source):
    """Where the hook would put each call of `step()`."""
    path, seen = tmp_path / "job.py", []
    path.write_text(textwrap.dedent(source))

    def step():
        around = [x for x in loops.enclosing(sys._getframe()) if x.place.startswith(str(path))]
        seen.append(of_plain_loop(around, None, len(seen) + 1))

    exec(compile(path.read_text(), str(path), "exec"), {"step": step})
    return seen


SHAPES = {
    "epochs and slices": (
        "n = 10\nfor epoch in range(1, 3 + 1):\n for i in range(0, n, 3): step()",
        ("epoch", 3),
    ),
    "steps alone": ("cfg = {'n': '12'}\nfor it in range(int(cfg['n'])): step()", ("step", 12)),
    "across functions": (
        """
        class Args: epochs = 4
        def one(data):
            for n, x in enumerate(data, start=1): step()
        def fit(args):
            for e in range(args.epochs): one([7, 7, 7])
        fit(Args())
        """,
        ("epoch", 4),
    ),
    "unnamed counters": ("for _ in range(3):\n for _ in range(4): step()", ("epoch", 3)),
    "counter overwritten": ("for _ in range(9):\n _, x = 0, 1\n step()", ("step", 9)),
    "while": ("n, last = 0, 7\nwhile n < last:\n step()\n n += 1", ("step", 7)),
    "break at a limit": (
        "steps, max_steps = 0, 8\nwhile True:\n steps += 1\n step()\n if steps >= max_steps: break",
        ("step", 8),
    ),
    "limit before the epochs end": (
        """
        def train(steps=0, max_steps=7):
            for epoch in range(1000):
                for i in range(3):
                    steps += 1
                    step()
                    if steps >= max_steps: return
        train()
        """,
        ("step", 7),
    ),
    "sweep": (
        "for lr in [0.1, 0.2]:\n for epoch in range(3):\n  for i in range(2): step()",
        ("epoch", 6),
    ),
    "phases": (
        """
        for epoch in range(3):
            for phase in ["train", "val"]:
                for i in range(2):
                    if phase == "train": step()
        """,
        ("epoch", 3),
    ),
    "resumed, with a moving start": (
        """
        class State: epoch = 6
        for epoch in range(State.epoch, 10):
            State.epoch = epoch
            for i in range(2): step()
        """,
        ("epoch", 4),
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_loops_give_the_total_and_an_even_count(tmp_path, name):
    source, (unit, total) = SHAPES[name]
    seen = positions(tmp_path, source)
    assert {(position.unit, position.total, position.doubt) for position in seen} == {
        (unit, total, "")
    }
    even = [total * n / len(seen) for n in range(1, len(seen) + 1)]
    assert [position.done for position in seen] == pytest.approx(even)


@pytest.mark.parametrize(
    "source",
    [
        "def n(left=[9, 9, 3]): return left.pop()\nfor e in range(n()): step()",
        "bad_epochs = 0\nwhile bad_epochs < 3:\n step()\n bad_epochs += 1",
        "for x in (y for y in 'abc'): step()",
    ],
)
def test_no_total_is_made_up(tmp_path, source):
    assert [position.total for position in positions(tmp_path, source)] == [None] * 3


def test_an_outer_loop_of_unknown_length_is_owned_up_to(tmp_path):
    seen = positions(tmp_path, "for fold in iter('ab'):\n for epoch in range(3): step()")
    assert "unknown length" in seen[0].doubt


def test_reading_loops_runs_no_property_and_keeps_nothing_alive(tmp_path):
    source = """
        import weakref
        class Job:
            reads = 0
            @property
            def epochs(self):
                Job.reads += 1
                return 2
        def train(job):
            for epoch in range(job.epochs):
                batch = Job()
                held = weakref.ref(batch)
                step()
                del batch
                assert held() is None
        train(Job())
        assert Job.reads == 1
    """
    assert len(positions(tmp_path, source)) == 2


def test_asking_a_length_leaves_the_random_generator_alone():
    class Shuffles:
        def __len__(self):
            return 5 + int(random.random())

    before = random.getstate()
    assert length_of(Shuffles()) == 5
    assert random.getstate() == before


def hooked_python(tmp_path, code, **environment):
    environment = HookFolder(tmp_path / "hook").install(environment)
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout.decode()


def test_the_jobs_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 1; print('theirs')")
    code = (
        "import sitecustomize, sys; print(sitecustomize.MINE, any('hook' in p for p in sys.path))"
    )
    assert hooked_python(tmp_path, code, PYTHONPATH=str(tmp_path)) == "theirs\n1 False\n"


def test_a_job_runs_on_when_the_hooks_folder_is_gone(tmp_path):
    code = (
        "import os, shutil; shutil.rmtree(os.environ['ECOSCHED_HOOK']); import tqdm;"
        "print(sum(tqdm.trange(5, disable=True)))"
    )
    assert hooked_python(tmp_path, code) == "10\n"


def test_a_job_submitted_from_a_job_does_not_inherit_its_hook(tmp_path):
    for own in ({}, {"PYTHONPATH": "a:b"}):
        assert without_hook(HookFolder(tmp_path).install(own)) == own


DISABLED_BARS = {
    "iterated": "for _ in tqdm(range(3000), disable=True): time.sleep(0.01)",
    "updated": "bar = tqdm(total=3000, disable=True)\nwhile 1: time.sleep(0.01); bar.update()",
}


@pytest.mark.parametrize("name", DISABLED_BARS)
def test_a_disabled_bar_gives_the_total(user, name):
    user.write("job.py", "import time\nfrom tqdm import tqdm\n" + DISABLED_BARS[name])
    predicted = user.json("estimate", "--pilot-time=2s", "job.py")["predicted"]
    assert "of 3,000 steps" in predicted["basis"]
    assert 30 <= predicted["duration_s"] < 60


def test_no_hook_leaves_the_environment_alone(user):
    seen = json.loads(
        user(
            "run", "--no-hook", "python", "-c", "import os, json; print(json.dumps([*os.environ]))"
        ).stdout
    )
    assert not {"PYTHONPATH", "ECOSCHED_HOOK"} & set(seen)


def test_of_two_ranks_outside_the_tree_one_is_followed_until_it_falls_silent():
    hook = HookProgress(None, None)
    record = {"stage": "a", "unit": "step", "total": 900, "steps_per_epoch": None}
    record |= {"source": "x", "ranks": 2, "doubt": ""}
    for second in range(1, 11):
        for pid in (7, 8):
            hook.feed(pid, record | {"done": second, "steps": second}, second, living=set())
    assert (len(hook.marks), hook.progress(None).doubt) == (10, "")
    hook.feed(8, record | {"done": 100, "steps": 100}, 100, living=set())
    assert hook.marks[-1] == (100, 100)


def simulate(epochs, steps, step_s, validation_s, start_up_s=20.0):
    """(the truth, the pilot's length, its estimate) for a job whose first steps are slow."""
    hook, rule, now_s = HookProgress(None, None), StopRule(None, False, True), start_up_s
    truth_s = start_up_s + epochs * (steps * step_s + validation_s) + 3 * 4 * step_s
    for step in range(1, epochs * steps + 1):
        now_s += step_s * (5 if step <= 3 else 1)
        record = {"stage": "a", "unit": "epoch", "done": step / steps, "total": epochs}
        record |= {"steps": step, "steps_per_epoch": steps, "source": "x", "ranks": 1, "doubt": ""}
        hook.feed(1, record, now_s, {1})
        if now_s >= rule.target_s(hook.progress(None), now_s):
            return truth_s, now_s, extrapolate(hook.progress(None), [(0, 0), (now_s, now_s)])
        now_s += validation_s * (step % steps == 0)
    pytest.fail("the pilot ran the whole job")


@pytest.mark.parametrize(("epochs", "steps"), [(1000, 20), (200, 100), (50, 400)])
def test_whole_epochs_take_in_validation_at_under_a_twentieth_of_an_hours_job(epochs, steps):
    truth_s, pilot_s, estimate = simulate(epochs, steps, 0.15, validation_s=steps * 0.05)
    assert truth_s > 3600
    assert estimate.duration_s == pytest.approx(truth_s, rel=0.01)
    assert pilot_s < 0.05 * truth_s


def test_hour_long_epochs_are_estimated_from_steps_with_room_for_validation():
    truth_s, pilot_s, estimate = simulate(5, 7200, 0.5, validation_s=400)
    assert pilot_s < 120
    assert estimate.duration_s == pytest.approx(truth_s - 5 * 400, rel=0.01)
    assert estimate.duration_range_s[1] > truth_s
