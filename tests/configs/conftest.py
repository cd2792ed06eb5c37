import pytest

BASE = """\
task: causal_lm
model: {name: llama, pretrained: false}
data: {path: "builtin:pydoc"}
trainer: {max_duration: 2ba}
"""


@pytest.fixture
def write_recipe(tmp_path):
    def write_recipe(text, name="recipe.yaml", base=BASE):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else (base + text).encode())
        return path

    return write_recipe
