"""`rtkernels inspect`: what the compiler makes of a call's kernels."""

import ast
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import rtkernels
from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.runtime import Device, DType, Spec
from rtkernels.runtime.implementations import explaining
from rtkernels.runtime.recording import record


def show(call: str, device: Device, with_ptx: bool) -> None:
    try:
        expression = ast.parse(call.strip(), mode="eval").body
    except SyntaxError:
        expression = None
    if not isinstance(expression, ast.Call):
        raise ValueError(f"{call!r} is not a call like 'rmsnorm(bfloat16[64, 4096])'")
    with explaining() as verdicts:
        kernels = record(_evaluate, (expression,), device=device)
    for verdict in dict.fromkeys(verdicts):
        print(verdict)
    if not kernels:
        print("This call launches nothing.")
    for _, kernel in kernels:
        report = compile_offline(kernel, device)
        print(f"{kernel} for {device.target}")
        print(f"  registers      {report.registers} per thread")
        print(f"  spills         {report.spilled_bytes} bytes")
        print(f"  stack          {report.stack_bytes} bytes")
        print(f"  shared memory  {report.shared_bytes} bytes per block")
        print(f"  compile time   {report.seconds:.2f} s")
        for warning in report.warnings:
            print(f"  {warning}")
        if with_ptx:
            print(report.ptx)


def _evaluate(node: ast.expr) -> Any:
    """Understands literals, tuples, `dtype[shape]` and calls."""
    if isinstance(node, ast.Call):
        options = {str(keyword.arg): _evaluate(keyword.value) for keyword in node.keywords}
        return _find(ast.unparse(node.func))(*map(_evaluate, node.args), **options)
    if isinstance(node, ast.Subscript):
        shape = ast.literal_eval(node.slice)
        shape = shape if isinstance(shape, tuple) else (shape,)
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise ValueError(f"{ast.unparse(node)} has a size that is not a whole number")
        return Spec(shape, DType(ast.unparse(node.value)))
    if isinstance(node, (ast.Tuple, ast.List)):
        return tuple(map(_evaluate, node.elts))
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{ast.unparse(node)} is neither a literal nor dtype[shape]") from None


def _find(name: str) -> Callable[..., Any]:
    """One of our public names, or the user's own from the current folder."""
    if name in rtkernels.__all__:
        return getattr(rtkernels, name)
    sys.path.append("")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"found no op {name}: {error}") from None
