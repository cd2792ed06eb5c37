"""Imports vLLM from its unpacked wheel, on a machine without a GPU. `make test-vllm` sets VLLM_DIRECTORY."""

import os
import re
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

collect_ignore_glob = [] if os.environ.get("VLLM_DIRECTORY") else ["test_*.py"]

# Compiled extensions, and packages for serving, media and kernels. None takes part in selecting a scheme.
_MOCKED_MODULES = re.compile(
    r"(vllm\.(_\w*C\w*|vllm_flash_attn)|torchaudio|torchcodec|cv2|uvloop|prometheus_client|llguidance|xgrammar"
    r"|flashinfer|openai|openai_harmony|fastapi|starlette|uvicorn|mistral_common)(\..*)?"
)
_CAPABILITIES = {"a100": (8, 0), "h100": (9, 0), "b200": (10, 0)}
# The lowest compute capability for which each of these compiled predicates is true.
_MIN_CAPABILITIES = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
}


class MockFinder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if _MOCKED_MODULES.fullmatch(name) else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


@pytest.fixture(scope="session", params=_CAPABILITIES)
def gpu(request, tmp_path_factory):
    """Makes vLLM see a GPU of this generation."""
    import transformers.modeling_utils  # noqa: F401 - it must find its optional packages before any is mocked

    if "vllm" not in sys.modules:
        os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm"))
        sys.path.insert(0, os.environ["VLLM_DIRECTORY"])
        sys.meta_path.insert(0, MockFinder())
        for name, minimum in _MIN_CAPABILITIES.items():
            setattr(torch.ops._C, name, lambda capability, minimum=minimum: capability >= minimum)
        import vllm.platforms
        from vllm.platforms.interface import Platform, PlatformEnum

        class SimulatedPlatform(Platform):
            _enum, device_name, device_type, dispatch_key = PlatformEnum.CUDA, "cuda", "cuda", "CPU"

            capability = None

            @classmethod
            def get_device_capability(cls, device_id=0):
                return cls.capability

        vllm.platforms._current_platform = SimulatedPlatform()
    from humming.device import current_device
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    capability = type(current_platform).capability = DeviceCapability(*_CAPABILITIES[request.param])
    type(current_device)._get_value = lambda _: SimpleNamespace(sm_version=capability.to_int())
    return request.param
