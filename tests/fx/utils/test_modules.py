import copy
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from composer_fx.fx.utils import ModuleRef, is_submodule_of, is_submodule_or_same

paths = st.lists(st.sampled_from(["layers", "1", "10"]), max_size=3)


@given(paths, paths)
def test_paths_compare_by_whole_segments(path, other):
    within = path[: len(other)] == other
    assert is_submodule_or_same(".".join(path), ".".join(other)) == within
    assert is_submodule_of(".".join(path), ".".join(other)) == (within and path != other)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_reference_is_no_child_and_follows_a_copy(clone):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model[1].source, model[1].parent = ModuleRef(model[0]), ModuleRef(model)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    duplicate = clone(model)
    assert duplicate[1].source.module is duplicate[0]
    assert duplicate[1].parent.module is duplicate
