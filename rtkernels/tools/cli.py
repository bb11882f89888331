"""The `rtkernels` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from rtkernels import __version__
from rtkernels.runtime.device import TYPICAL_DEVICES
from rtkernels.tools import bench, doctor, generation, inspection, supervision, tuning


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rtkernels")
    parser.add_argument("--version", action="version", version=f"rtkernels {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the driver, NVRTC, CuPy, GPU and cache; run a kernel")
    generation.add_arguments(
        commands.add_parser("generate", help="stream a Hugging Face model's answer to a prompt")
    )
    tuning.add_arguments(
        commands.add_parser("tune", help="check and time the kernels for a model on this GPU")
    )
    bench.add_arguments(commands.add_parser("bench", help="print a table of times on this GPU"))
    inspect = commands.add_parser(
        "inspect",
        help="show the registers, spills and shared memory of a call's kernels; needs no GPU",
    )
    inspect.add_argument(
        "call",
        help="an op with its arrays as dtype[shape], like 'rmsnorm(bfloat16[64, 4096], eps=1e-5)';"
        " your own by its module, like 'my_ops.scale(float32[8, 64])'",
    )
    inspect.add_argument("--target", choices=TYPICAL_DEVICES, default="sm_90a")
    inspect.add_argument("--ptx", action="store_true", help="also print the PTX")
    inspect.add_argument("--trials", action="store_true", help="as if every trial had been won")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "doctor":
            return 0 if doctor.examine() else 1
        if arguments.command == "inspect":
            device = TYPICAL_DEVICES[arguments.target]
            inspection.show(arguments.call, device, arguments.ptx, arguments.trials)
        else:
            commands = {"generate": generation, "tune": tuning, "bench": bench}
            commands[arguments.command].run(arguments)
    except supervision.REPORTED as error:
        print(f"rtkernels {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\nrtkernels {arguments.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
