"""All-reduce, fused with the residual sum and the norm that follow it in a layer."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from rtkernels.comm.collectives import check_invariance, collective, takes_two_shots
from rtkernels.comm.group import BOX_BYTES, LANES, Group, Kind
from rtkernels.ops.common.row_output import RowOutput
from rtkernels.ops.common.row_tiles import TileKernel
from rtkernels.ops.common.tiling import VECTOR_BYTES, WARP_SIZE
from rtkernels.ops.norm import AddRmsnorm, rmsnorm_kernel
from rtkernels.ops.quant import plan_result
from rtkernels.runtime import Device, Launch, Spec
from rtkernels.runtime.kernel import HostWork
from rtkernels.runtime.params import require_dense

WARP_ROW_BYTES = 2 * WARP_SIZE * VECTOR_BYTES  # rmsnorm gives a wider row a block of its own


class AllReduceAddRmsnorm(AddRmsnorm):
    group: str
    batch_invariant: bool

    def check(self) -> tuple[Spec | None, ...]:
        check_invariance(Group.named(self.group), self.batch_invariant)
        return super().check()

    def plan(self, results: tuple[Any, ...], device: Device) -> Iterator[Launch | HostWork]:  # type: ignore[override]
        group, x = Group.named(self.group), require_dense(self.x)
        yield group.guard(device)
        if group.workspaces and _has_a_lane_per_row(x):
            y = results[0] if self.quant is None else results[:-1]
            yield from plan_result(self, x.shape, y, functools.partial(self._fused_kernel, group))
        else:
            sums = Spec(x.shape, x.dtype)
            yield from collective(group, Kind.all_reduce, x, sums, self.batch_invariant)
            yield from AddRmsnorm.plan(dataclasses.replace(self, x=sums), results, device)

    def _fused_kernel(self, group: Group, output: RowOutput) -> TileKernel:
        kernel, x = rmsnorm_kernel(self, self.residual, output), self.x
        two_shots = takes_two_shots(group.size, x.size * x.dtype.itemsize)
        peers = group.peers(self._name, x.dtype, x.size, x.shape[-1])
        return dataclasses.replace(
            kernel,
            constants={**kernel.constants, **group.constants(), "TWO_SHOTS": two_shots},
            params={**kernel.params, "input": {**kernel.params["input"], "peers": peers}},
            headers={"norm/row_input.cuh": '#include "comm/reduced_input.cuh"'},
        )


def _has_a_lane_per_row(x: Spec) -> bool:
    width = x.shape[-1]
    return WARP_ROW_BYTES < width * x.dtype.itemsize <= BOX_BYTES and x.size <= LANES * width
