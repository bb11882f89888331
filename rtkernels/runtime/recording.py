"""Finds the kernels that a function would launch, and builds them ahead of time."""

import concurrent.futures
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rtkernels.runtime import dispatch, tree
from rtkernels.runtime.device import Device
from rtkernels.runtime.interfaces import Backend, Framework
from rtkernels.runtime.kernel import Kernel
from rtkernels.runtime.op import Op


def record(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: Device | None = None,
) -> list[tuple[Backend | None, Kernel]]:
    """Call `function` with its ops checked and planned, but not run.

    Gives each kernel with the backend that it would run on. With `device`, plans are made for
    that card instead, which need not be there, and there is no backend.
    """
    found: dict[tuple[Backend | None, Kernel], None] = {}

    def note_kernels(op: type[Op], arguments: tuple[Any, ...]) -> Any:
        framework, call, arrays = dispatch.describe_call(op, arguments)
        backend = None
        if device is None:
            backend = framework.backend_for(call.device)
            steps = call.plan(backend.device).kernel_steps
        else:
            steps = call.plan(device).kernel_steps
        found.update({(backend, step.launch.kernel): None for step in steps})
        if backend and op._makes_constants and not call.written_slots:
            return framework.run_once(call, arrays)
        return framework.skip(call, arrays)

    kwargs = kwargs or {}
    framework = _first_framework((args, tuple(kwargs.values())))
    token = dispatch.INTERCEPTOR.set(note_kernels)
    try:
        if framework is None:
            function(*args, **kwargs)
        else:
            framework.rehearse(function, *args, **kwargs)
    finally:
        dispatch.INTERCEPTOR.reset(token)
    return list(found)


def _first_framework(arguments: Any) -> Framework | None:
    frameworks = []

    def visit(leaf: Any, _: str) -> None:
        if isinstance(leaf, Mapping):
            tree.map_leaves(visit, list(leaf.values()))
        else:
            frameworks.append(dispatch.framework_for(type(leaf)))

    tree.map_leaves(visit, arguments)
    return next(filter(None, frameworks), None)


def precompile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """Build, in parallel, every kernel that `function(*args, **kwargs)` would launch.

    The function is called once with its ops skipped: they change nothing and their new results
    hold zeros. But the ops that make weights, masks and states (`quantize`, `import_weight`,
    `prepare_weight` and their like) do run, since a model may keep what it made on first use. Its
    other work runs as usual, except that with JAX arguments it is only traced.
    An `rk.Spec` can stand in for an array that only ops look at. A terminal gets a progress bar.

    Returns:
        How many different kernels the function uses.

    Example:
        >>> rk.precompile(rk.rmsnorm, rk.Spec((1, 4096), "bfloat16"))
        1
    """
    from tqdm import tqdm

    kernels = record(function, args, kwargs)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = [pool.submit(backend.load, kernel) for backend, kernel in kernels if backend]
        finished = concurrent.futures.as_completed(builds)
        for build in tqdm(finished, "Compiling", len(builds), unit="kernel", disable=None):
            build.result()
    return len(kernels)
