"""What we answer in place of vLLM's platform."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.utils.import_utils import resolve_obj_by_qualname

import rtkernels as rk
from rtkernels import engines
from rtkernels.engines.vllm import scope

STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
WORKER = "rtkernels.engines.vllm.worker.Worker"
BACKENDS = {
    "RTKERNELS": "rtkernels.engines.vllm.attention.Backend",
    "RTKERNELS_MLA": "rtkernels.engines.vllm.mla.Backend",
    "RTKERNELS_MLA_SPARSE": "rtkernels.engines.vllm.sparse_mla.Backend",
}

declined_attention: dict[str, str] = {}
"""For the table: by the name of each of vLLM's backends that was chosen, why ours was not."""


def _our_backend(layer: Any, config: Any) -> tuple[str, str | None]:
    """The name of the one for this kind of layer, and any reason against it."""
    if not layer.use_mla:
        return "RTKERNELS", scope.why_nothing(config)
    if not layer.use_sparse:
        return "RTKERNELS_MLA", scope.why_not_layers(config)
    return "RTKERNELS_MLA_SPARSE", scope.why_not_layers(config) or scope.why_not_sparse(config)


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
        name, reason = _our_backend(layer, config)
        if selected_backend is not None and selected_backend.name != name:
            reason = "this backend was asked for"
        if not reason:
            validate = resolve_obj_by_qualname(BACKENDS[name]).validate_configuration
            capability = cls.get_device_capability()
            reason = ", ".join(validate(device_capability=capability, **layer._asdict()))
        if not reason:
            return BACKENDS[name]
        path = super().get_attn_backend_cls(selected_backend, layer, num_heads)  # type: ignore[misc]
        declined_attention[resolve_obj_by_qualname(path).get_name()] = reason
        return path
