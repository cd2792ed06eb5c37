"""Detection of a language model's output head."""

from contextlib import suppress

from torch import nn

from ..graph import find_blocks


def find_head_paths(model: nn.Module) -> set[str]:
    """Returns the paths of the modules whose weight projects onto a vocabulary when a linear op reads it."""
    named_modules = dict(model.named_modules(remove_duplicate=False))
    modules = named_modules.values()
    embeddings = [module for module in modules if isinstance(module, nn.Embedding)]
    table_ids = {id(embedding._parameters.get("weight")) for embedding in embeddings} - {id(None)}
    head_ids = {id(module) for module in modules if id(module._parameters.get("weight")) in table_ids}
    pretrained_models = [module for module in modules if hasattr(type(module), "get_output_embeddings")]
    for module in pretrained_models:
        with suppress(NotImplementedError, AttributeError):
            head_ids.add(id(module.get_output_embeddings()))  # pyright: ignore[reportCallIssue]
    if embeddings and not pretrained_models:
        vocab_size, blocks = max(embedding.num_embeddings for embedding in embeddings), find_blocks(model)
        block_members = {id(member) for module in modules if id(module) in blocks for member in module.modules()}
        linears = [module for module in modules if isinstance(module, nn.Linear) and id(module) not in block_members]
        head_ids.update([id(linear) for linear in linears if linear.out_features == vocab_size][-1:])
    return {path for path, module in named_modules.items() if id(module) in head_ids}
