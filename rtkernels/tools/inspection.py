"""`rtkernels inspect`: what the compiler makes of a call's kernels."""

import contextlib

from rtkernels.backends.cuda.nvrtc import compile_offline
from rtkernels.runtime import Device
from rtkernels.runtime.implementations import assuming_trials_won, explaining
from rtkernels.runtime.recording import record
from rtkernels.tools.call_text import CallText


def show(call: str, device: Device, with_ptx: bool, with_trials: bool) -> None:
    trials = assuming_trials_won() if with_trials else contextlib.nullcontext()
    with explaining() as verdicts, trials:
        kernels = record(CallText(call).on_specs, device=device)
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
