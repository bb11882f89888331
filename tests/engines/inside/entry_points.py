"""Light functions that name the classes, since an engine loads these while it is half imported."""


def vllm_platform():
    return "tests.engines.inside.vllm_platform.Simulator"


def vllm_worker():
    from tests.engines.inside import vllm_platform

    vllm_platform.adapt_worker()


def sglang_platform():
    return "tests.engines.inside.sglang_platform:Simulator"
