"""Programs with our custom call outlive their process, and its handler is what XLA expects."""

import ctypes
import json
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rtkernels as rk
from rtkernels.frameworks import jax_ffi, jax_program
from tests.support import run_python

OURS = [jax.export.DisabledSafetyCheck.custom_call("rtkernels")]

CACHED = """
    import sys, jax, jax.numpy as jnp, rtkernels as rk
    from jax.sharding import AxisType

    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    kinds = AxisType.Explicit, AxisType.Auto
    meshes = [jax.make_mesh((jax.device_count(),), ("rows",), (kind,)) for kind in kinds]
    for width, mesh in enumerate([None, *meshes], 64):  # or one device would make two of them alike
        x = jnp.full((2 * jax.device_count(), width), 3.0)
        x = jax.device_put(x, mesh and jax.NamedSharding(mesh, jax.P("rows")))
        for eps, expected in [(7.0, 0.75), (27.0, 0.5)]:
            events.clear()
            y = jax.jit(lambda x: rk.rmsnorm(x, eps=eps))(x)
            print("/jax/compilation_cache/cache_hits" in events)
            assert abs(jax.device_get(y) - expected).max() < 1e-6
"""


def test_a_second_process_finds_programs_in_the_compilation_cache(tmp_path):
    settings = dict(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="1",
    )
    assert run_python(CACHED, **settings).split() == ["False"] * 6
    assert run_python(CACHED, **settings).split() == ["True"] * 6


def test_an_exported_program_runs_in_a_process_that_never_traced_it(rng, tmp_path):
    pytest.importorskip("flatbuffers")

    def step(q, k, pool, key):
        pools = rk.write_kv_cache(k, k, pool, pool, jnp.array([20, 35]))
        pages = jnp.array([[0, 1], [2, 3]]), jnp.array([21, 4])
        out = rk.paged_attention(q, *pools, *pages)
        codes = rk.quantize(out, rk.INT8_ROW)
        return out, codes.values, pools[0], rk.sample(out[:, :, 0], seed=key, offset=0)

    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("model",))
    shapes = (2, 4, 64), (2, 2, 64), (4, 16, 2, 64)
    arrays = [rng.standard_normal(shape).astype("float16") for shape in shapes]
    arrays.append(np.array([1, 2], "uint32"))
    specs = jax.P(None, "model"), jax.P(None, "model"), jax.P(None, None, "model"), jax.P()
    placed = [
        jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)
    ]
    exported = jax.export.export(jax.jit(step), disabled_checks=OURS)(*placed)
    (tmp_path / "program").write_bytes(exported.serialize())
    np.savez(tmp_path / "arrays", *arrays, *jax.jit(step)(*placed))
    run_python(f"""
        import rtkernels, jax, numpy as np

        program = jax.export.deserialize(open("{tmp_path}/program", "rb").read())
        arrays = list(np.load("{tmp_path}/arrays.npz").values())
        mesh = jax.make_mesh((program.nr_devices,), ("model",))
        results = program.call(*jax.device_put(tuple(arrays[:4]), program.in_shardings_jax(mesh)))
        for result, expected in zip(results, arrays[4:], strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    """)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_exporting_from_automatic_axes():
    pytest.importorskip("flatbuffers")
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.full((4, 64), 3.0), jax.NamedSharding(mesh, jax.P("rows")))
    norm = jax.sharding.explicit_axes(
        lambda x: rk.rmsnorm(x, eps=7.0), in_sharding=(jax.P("rows"),)
    )
    with jax.set_mesh(mesh):
        exported = jax.export.export(jax.jit(norm), disabled_checks=OURS)(x)
        program = jax.jit(jax.export.deserialize(exported.serialize()).call).lower(x).compile()
    assert "all-" not in program.as_text()
    np.testing.assert_allclose(program(x), 0.75, rtol=1e-6)


def test_a_program_that_was_traced_with_too_little_scratch_is_refused(monkeypatch):
    monkeypatch.setattr(jax_program, "_programs", {})
    jax.eval_shape(lambda x: rk.quantize(x, rk.FP8_TENSOR), jnp.ones((64, 4096)))
    ((template, scratch, variant),) = map(json.loads, jax_program._programs)
    assert scratch
    call = jax.ffi.ffi_call("rtkernels", jax.ShapeDtypeStruct((1,), "uint8"))
    with pytest.raises(Exception, match="trace it for this card, release and tuning"):
        call(jnp.ones(1), call=json.dumps([template, [], variant])).block_until_ready()


STRUCTURES = {
    "ByteSpan": jax_ffi.ByteSpan,
    "Buffer": jax_ffi.Buffer,
    "Args": jax_ffi.Args,
    "Rets": jax_ffi.Rets,
    "Attrs": jax_ffi.Attrs,
    "Api_Version": jax_ffi.ApiVersion,
    "Api": jax_ffi.Api,
    "CallFrame": jax_ffi.CallFrame,
    "Metadata": jax_ffi.Metadata,
    "Metadata_Extension": jax_ffi.MetadataExtension,
    "Error_Create_Args": jax_ffi.ErrorCreateArgs,
    "Stream_Get_Args": jax_ffi.StreamGetArgs,
    "DeviceOrdinal_Get_Args": jax_ffi.DeviceOrdinalGetArgs,
}

# XLA's side of a call on a GPU, in the terms of its own header.
GPU_RUNTIME = """
#include "xla/ffi/api/c_api.h"

using Extension = decltype(XLA_FFI_Metadata_Extension::extension_base);
static XLA_FFI_Api api;
static XLA_FFI_Error* const FAILURE = (XLA_FFI_Error*)1;

extern "C" int traits_of(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata{};
  metadata.api_version.major_version = api.api_version.minor_version = XLA_FFI_API_MINOR;
  XLA_FFI_Metadata_Extension extension{Extension{0, XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_CallFrame frame{0, &extension.extension_base, &api};
  const XLA_FFI_Api_Version& version = metadata.api_version;
  if (handler(&frame) || version.major_version != XLA_FFI_API_MAJOR) return -1;
  if (version.minor_version != XLA_FFI_API_MINOR) return -1;
  return metadata.traits == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}

// The context stands for the stream, which a null one lacks.
extern "C" XLA_FFI_Error* execute(XLA_FFI_Handler* handler, XLA_FFI_ExecutionContext* context) {
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) {
    args->stream = args->ctx;
    return args->ctx && args->struct_size >= XLA_FFI_Stream_Get_Args_STRUCT_SIZE ? 0 : FAILURE;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) {
    args->device_ordinal = 3;
    return args->struct_size >= XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE ? 0 : FAILURE;
  };
  XLA_FFI_Buffer operand{}, result{};
  operand.data = (void*)(1L << 46);
  XLA_FFI_ByteSpan text{"textual", 4};
  void *args = &operand, *rets = &result, *attrs = &text;
  XLA_FFI_CallFrame frame{0, nullptr, &api, context, XLA_FFI_ExecutionStage_EXECUTE};
  frame.args.size = frame.rets.size = frame.attrs.size = 1;
  frame.args.args = &args, frame.rets.rets = &rets, frame.attrs.attrs = &attrs;
  return handler(&frame);
}
"""


def test_the_gpus_handler_against_xlas_header(tmp_path, monkeypatch):
    checks = [
        f"static_assert(offsetof(XLA_FFI_{name}, {field}) == {getattr(kind, field).offset}"
        f" && sizeof(XLA_FFI_{name}::{field}) == {getattr(kind, field).size});"
        for name, kind in STRUCTURES.items()
        for field, _ in kind._fields_
        if not field.startswith("_")
    ]
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-I", jax.ffi.include_dir(), "-o", "xla.so"]
    subprocess.run(
        command, input="\n".join([GPU_RUNTIME, *checks]), text=True, cwd=tmp_path, check=True
    )
    xla, handlers, calls = ctypes.CDLL(tmp_path / "xla.so"), {}, []
    monkeypatch.setattr(jax.ffi, "pycapsule", lambda handler: handler)
    monkeypatch.setattr(
        jax.ffi,
        "register_ffi_target",
        lambda name, handler, platform: handlers.update({(name, platform): handler}),
    )
    for name in ("replayed", "called"):
        jax_ffi.register(name, lambda *call: calls.append(call), is_replayable=name == "replayed")
    traits = {key: xla.traits_of(handler) for key, handler in handlers.items()}
    assert traits == dict.fromkeys(handlers, 0) | {("replayed", "CUDA"): 1}
    assert xla.execute(handlers["replayed", "CUDA"], ctypes.c_void_p(2**47)) == 0
    assert xla.execute(handlers["replayed", "CUDA"], None) == 1
    assert calls == [(b"text", [2**46, 0], 3, 2**47)]


def test_a_process_ends_though_programs_are_still_running():
    printed = run_python(
        """
        import signal, jax, jax.numpy as jnp, rtkernels as rk

        signal.alarm(300)  # in place of a hang
        step = jax.jit(lambda x: rk.rmsnorm(x) @ jnp.ones((2048, 2048), x.dtype))
        x = jnp.ones((256, 2048), "bfloat16")
        results = [step(x) for _ in range(12)]
        print(len(results))
        """
    )
    assert printed.split() == ["12"]
