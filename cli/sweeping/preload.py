"""Imported by the fork server: slow initialization that every trial would otherwise repeat. It has no trial state."""

import transformers
from composer.utils import collect_env

from . import isolation  # noqa: F401

collect_env.get_cpu_model()
transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values()  # Composer's HuggingFaceModel imports every one of them
