"""What we answer in place of vLLM's platform."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.utils.import_utils import resolve_obj_by_qualname

import rtkernels as rk
from rtkernels import engines
from rtkernels.engines.vllm import scope

STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
WORKER = "rtkernels.engines.vllm.worker.Worker"
# By whether the layer is MLA.
BACKENDS = {
    False: ("RTKERNELS", "rtkernels.engines.vllm.attention.Backend"),
    True: ("RTKERNELS_MLA", "rtkernels.engines.vllm.mla.Backend"),
}

declined_attention: dict[str, str] = {}
"""For the table: by the name of each of vLLM's backends that was chosen, why ours was not."""


class Platform:
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)  # type: ignore[misc]
        # vLLM's compile cache is keyed on this field, and it reaches workers on other machines.
        vllm_config.additional_config = {
            "rtkernels_lossless": engines.is_on(engines.LOSSLESS),
            **vllm_config.additional_config,
            "rtkernels": rk.__version__,
        }
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == STOCK_WORKER:
            parallel.worker_cls = WORKER
        elif parallel.worker_cls != WORKER and not issubclass(
            resolve_obj_by_qualname(parallel.worker_cls), resolve_obj_by_qualname(WORKER)
        ):
            raise ValueError(
                f"worker_cls is {parallel.worker_cls}; expected a subclass of {WORKER}"
            )

    @classmethod
    def get_attn_backend_cls(
        cls: Any, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        config, layer = get_current_vllm_config(), attn_selector_config
        name, path = BACKENDS[layer.use_mla]
        if selected_backend is not None and selected_backend.name != name:
            reason = "this backend was asked for"
        else:
            capability = cls.get_device_capability()
            backend = resolve_obj_by_qualname(path)
            invalid = backend.validate_configuration(
                device_capability=capability, **layer._asdict()
            )
            why_not = scope.why_not_layers if layer.use_mla else scope.why_nothing
            reason = why_not(config) or ", ".join(invalid)
        if not reason:
            return path
        path = super().get_attn_backend_cls(selected_backend, layer, num_heads)  # type: ignore[misc]
        declined_attention[resolve_obj_by_qualname(path).get_name()] = reason
        return path
