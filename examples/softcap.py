"""An op of your own: `cap * tanh(x / cap)`, for CuPy, torch and JAX, eager or traced.

Run it with `python examples/softcap.py`; the kernel is softcap.cu beside this file.
"""

from pathlib import Path

import rtkernels as rk

THREADS = 256


class Softcap(rk.Op):
    x: rk.Spec
    cap: float = 30.0

    def check(self) -> rk.Spec:
        self.x.require(("float16", "bfloat16", "float32"), ("rows", "width"))
        if not self.cap > 0:
            raise ValueError(f"cap is {self.cap}; expected a positive number")
        return rk.Spec(self.x.shape, self.x.dtype)

    def plan(self, y: rk.Spec, device: rk.Device) -> list[rk.Launch]:
        rows, width = y.shape
        kernel = rk.Kernel(Path(__file__).with_name("softcap.cu"), THREADS=THREADS, T=y.dtype)
        params = dict(x=self.x, y=y, width=width, cap=self.cap)
        return [rk.Launch(kernel, grid=(rows, (width + THREADS - 1) // THREADS), params=params)]


if __name__ == "__main__":
    import numpy as np

    logits = np.array([[-100, 1, 100]], np.float32)
    if rk.device_info().name != "simulator":
        import cupy

        logits = cupy.asarray(logits)
    print(Softcap.call(logits, cap=20.0))
