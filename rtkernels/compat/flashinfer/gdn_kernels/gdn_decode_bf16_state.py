"""`gdn_decode.gated_delta_rule_mtp`, with the arguments of the kernel for bfloat16 states."""

from typing import Any

from torch import Tensor

from rtkernels.compat._refusals import refuse
from rtkernels.compat.flashinfer import gdn_decode

LEAST_THRESHOLD = 15  # above it, softplus is the identity in float32


def gated_delta_rule_mtp(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    q: Any = None,
    k: Any = None,
    v: Any = None,
    b: Any = None,
    initial_state_source: Any = None,
    initial_state_indices: Any = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    accepted_steps: None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    scale: float | None = None,
    output: Tensor | None = None,
    disable_output: bool = False,
    recovery_steps: int = 0,
) -> Tensor:
    """The outputs alone."""
    if softplus_beta != 1 or softplus_threshold < LEAST_THRESHOLD:
        refuse("flashinfer.gdn_kernels.*", "another softplus", "leave its two constants out")
    if accepted_steps is not None or disable_output or recovery_steps:
        refuse(
            "flashinfer.gdn_kernels.*",
            "accepted_steps, disable_output or recovery_steps",
            "give rk.gated_delta_rule its num_accepted",
        )
    return gdn_decode.gated_delta_rule_mtp(
        *(
            q,
            k,
            v,
            initial_state_source,
            initial_state_indices,
            A_log,
            a,
            dt_bias,
            b,
            scale,
            output,
        ),
        intermediate_states_buffer=intermediate_states_buffer,
        ssm_state_indices=ssm_state_indices,
        disable_state_update=disable_state_update,
        use_qk_l2norm=use_qk_l2norm_in_kernel,
        output_state_indices=output_state_indices,
    )[0]
