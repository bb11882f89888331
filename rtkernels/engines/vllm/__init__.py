"""The plug-in for vLLM.

`install` puts our choices of worker and attention ahead of the platform's. The worker then takes
the rest over as it loads the model.
"""

import functools

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import register_backend

from rtkernels.engines.takeover import layer_over
from rtkernels.engines.vllm.platform import BACKENDS, Platform


@functools.cache
def install() -> None:
    for name, path in BACKENDS.items():
        register_backend(name, path)
    layer_over(current_platform, Platform)
