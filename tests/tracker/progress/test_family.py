"""Which of a job's processes is followed."""

from ecosched.tracker.hook.levels import Level, Look
from ecosched.tracker.progress.family import Family


def test_of_two_ranks_outside_the_tree_one_is_followed_until_it_falls_silent():
    family = Family()
    for pid in (7, 8):
        family.note(pid, [Look([Level("steps", turns=pid, length=900)])], 10)
    family.refresh(set(), 11)
    assert family.look()[1] == [7]
    family.note(8, [Look([Level("steps", turns=100, length=900)])], 100)
    family.refresh(set(), 100)
    assert family.look() == (Look([Level("steps", turns=100, length=900)]), [8])


def test_threads_add_up_under_a_pools_count_and_leave_a_doubt_without_one():
    family, task = Family(), Look([Level("work", turns=25, length=100)], is_worker=True)
    pool = Look([Level("pool", turns=4, length=40, gathers=True)], waiting=True)
    family.note(7, [pool, task, task], 1)
    assert [level.turns for level in family.look()[0].levels] == [4, 0.5]
    family.note(7, [Look(waiting=True), task, task], 2)
    assert family.look()[0].follows == "the other tasks of a pool"
