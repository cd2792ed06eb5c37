import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from composer_fx.fx.utils import ActivityContext, ActivityContextDuplicateException, ActivityContextMaxDepthException


@pytest.mark.parametrize(("reverse", "order"), [(False, ["a", "b", "c"]), (True, ["c", "b", "a"])])
def test_nesting(reverse, order):
    context = ActivityContext(reversed=reverse)
    with context("a"):
        with context("b"), context("c"):
            assert list(context) == order
            assert context.get_active() == context[-1] == order[-1]
            assert "b" in context
        assert list(context) == ["a"]
    assert context.get_active() is None
    assert not context.is_active()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_depth": 2}, ActivityContextMaxDepthException),
        ({"no_duplicates": True}, ActivityContextDuplicateException),
    ],
)
def test_a_refused_value_leaves_the_stack_as_it_was(options, error):
    context = ActivityContext(**options)
    with context(1), context(2):
        with pytest.raises(error), context(1):
            pass
        assert list(context) == [1, 2]


def test_unwinds_after_an_exception():
    context = ActivityContext()
    with pytest.raises(KeyError), context(1), context(2):
        raise KeyError
    assert len(context) == 0


def test_other_threads_and_copies_see_nothing_active():
    context = ActivityContext(max_depth=1)
    with context(0), ThreadPoolExecutor(1) as pool:
        assert context.is_active()
        assert pool.submit(context.get_active).result() is None
        duplicate = copy.deepcopy(context)
        assert (duplicate.max_depth, duplicate.is_active()) == (1, False)
