"""What a worker tells FastDeploy's other processes: its tokens, and which layers are cached.

The queues, the shared words and their contents are FastDeploy's, so its own readers work.
"""

import concurrent.futures
import ctypes
import functools
import itertools
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import paddle
from paddle import Tensor

import rtkernels as rk
from rtkernels.compat.fastdeploy_ops._queues import Queue
from rtkernels.compat.fastdeploy_ops._tensors import is_on

SIGNALS_LAYERS = "FLAGS_fmt_write_cache_completed_signal"
SHARED_FOLDER = Path("/dev/shm")
STEP_MODULUS = 100003
LAYER_QUEUE_FOLDER, FIRST_LAYER_QUEUE, LAYER_MESSAGE_SLOTS = "/opt/", 1024, 512
TOKEN_MESSAGE_SLOTS, TOKENS_PER_SLOT = 256, 6


def speculate_save_output(
    accept_tokens: Tensor,
    accept_num: Tensor,
    not_need_stop: Tensor,
    rank_id: int,
    save_each_rank: bool,
) -> None:
    """Send the message's id, negative once all has stopped; the slots; the counts; the tokens."""
    if rank_id > 0 and not save_each_rank:
        return
    identity, slots = int(os.environ.get("INFERENCE_MSG_ID", 1)), len(accept_tokens)
    if identity == 2 or identity < 0:
        raise ValueError(f"INFERENCE_MSG_ID is {identity}; expected a positive number other than 2")
    counts = accept_num.flatten().tolist()[:slots]
    if slots > TOKEN_MESSAGE_SLOTS or max(counts, default=0) > TOKENS_PER_SLOT:
        raise ValueError(
            f"accept_tokens has {slots} slots of up to {max(counts)} tokens; a message holds"
            f" {TOKEN_MESSAGE_SLOTS} of {TOKENS_PER_SLOT}"
        )
    words = [identity if not_need_stop.item() else -identity, slots]
    words += _padded(counts, TOKEN_MESSAGE_SLOTS)
    words += itertools.chain(*(_padded(row, TOKENS_PER_SLOT) for row in accept_tokens.tolist()))
    number = int(os.environ.get("INFERENCE_MSG_QUEUE_ID", 1))
    _queue(os.getcwd(), number, 2 + TOKEN_MESSAGE_SLOTS * (1 + TOKENS_PER_SLOT)).send(words)


def _padded(words: list[int], length: int) -> list[int]:
    return (words + [0] * length)[:length]


_queue = functools.cache(Queue)


def _layer_queue(rank: int) -> Queue:
    return _queue(LAYER_QUEUE_FOLDER, FIRST_LAYER_QUEUE + rank, 2 + 3 * LAYER_MESSAGE_SLOTS)


# A message for each layer, which names the step's prefills

_next_message: Callable[[], Callable[[], None]] | None = None


def init_kv_signal_per_query(
    seq_lens_encoder_tensor: Tensor,
    seq_lens_this_time_tensor: Tensor,
    seq_lens_decoder_tensor: Tensor,
    rank: int,
    num_layers: int,
) -> None:
    """From now on, each cache write sends how many slots prefill, its layer, and for each of those
    the slot, its cached tokens and its new ones."""
    global _next_message
    if not is_on(SIGNALS_LAYERS):
        return
    prompts, cached = (
        x.flatten().tolist()[: len(seq_lens_this_time_tensor)]
        for x in (seq_lens_encoder_tensor, seq_lens_decoder_tensor)
    )
    prefills = [(slot, cached[slot], prompt) for slot, prompt in enumerate(prompts) if prompt > 0]
    if len(prefills) > LAYER_MESSAGE_SLOTS:
        raise ValueError(f"{len(prefills)} slots prefill; a message holds {LAYER_MESSAGE_SLOTS}")
    queue, layers, triples = _layer_queue(rank), itertools.count(), [*itertools.chain(*prefills)]

    def next_message() -> Callable[[], None]:
        return functools.partial(queue.send, [len(prefills), next(layers), *triples])

    _next_message = next_message


def get_output_kv_signal(x: Tensor, rank_id: int, wait_flag: bool) -> None:
    """Put the next such message at the start of `x`, or two -1s if there is none."""
    message = _layer_queue(rank_id).receive(wait_flag)
    words = [-1, -1] if message is None else message[: 2 + 3 * message[0]]
    if x.dtype != paddle.int32 or not (x.place.is_cpu_place() and x.is_contiguous()):
        raise TypeError("x must be a contiguous int32 tensor on the host")
    if len(words) > x.size:
        raise ValueError(f"x has {x.size} elements, but the message has {len(words)}")
    packed = (ctypes.c_int32 * len(words))(*words)
    ctypes.memmove(x.data_ptr(), packed, ctypes.sizeof(packed))


# Or two shared words: the last layer that is written, and the step

_shared_words: dict[Path, tuple[ctypes.c_int32, int]] = {}


def open_shm_and_get_meta_signal(rank: int, device_id: int, keep_pd_step_flag: bool) -> Tensor:
    """Begin a step, unless it is kept. Gives a layer of -1, its word's address and its file."""
    address, descriptor = 0, -1
    if is_on(SIGNALS_LAYERS):
        owner = f"{rank}.{device_id}"
        if os.environ.get("ENABLE_EP_DP") == "1":
            owner = f"tprank0_dprank{rank}_{os.environ.get('SHM_UUID', '')}"
        name = f"splitwise_complete_prefilled_{{}}_{owner}"
        paths = [SHARED_FOLDER / name.format(kind) for kind in ("layer", "step")]
        begins_step = not keep_pd_step_flag or paths[0] not in _shared_words
        (layer, descriptor), (step, _) = map(_shared_word, paths)
        if begins_step:
            layer.value, step.value = -1, (step.value + 1) % STEP_MODULUS
        address = ctypes.addressof(layer)
    return paddle.to_tensor([-1, address, descriptor], "int64", place=paddle.CPUPlace())


def _shared_word(path: Path) -> tuple[ctypes.c_int32, int]:
    if path not in _shared_words:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        os.ftruncate(descriptor, 4)
        _shared_words[path] = ctypes.c_int32.from_buffer(mmap.mmap(descriptor, 4)), descriptor
    return _shared_words[path]


def init_signal_layerwise(kv_signal_metadata: Tensor, layer_id: int) -> Tensor:
    """The `kv_signal_data` of one layer."""
    _, *word = kv_signal_metadata.tolist()
    return paddle.to_tensor([layer_id, *word], "int64", place=paddle.CPUPlace())


def announce_layer(cache: Tensor, kv_signal_data: Tensor | None) -> None:
    """Send the layer's signal, of whichever kind is on, once the stream has written its cache."""
    if not is_on(SIGNALS_LAYERS):
        return
    if is_on("FLAGS_use_pd_disaggregation_per_chunk"):
        if _next_message is not None:
            _relay().after(cache, _next_message())
    elif kv_signal_data is not None:
        layer, address, _ = kv_signal_data.tolist()
        words = {ctypes.addressof(word): word for word, _ in _shared_words.values()}
        if address not in words:
            raise ValueError(
                "kv_signal_data is not from this module's open_shm_and_get_meta_signal"
            )
        _relay().after(cache, functools.partial(setattr, words[address], "value", layer))


class _Relay:
    """A thread that does things in order, each when the GPU has got as far as it was asked for."""

    def __init__(self) -> None:
        self._signal, self._posts = rk.serving.LayerSignal(1), itertools.count(1)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "rtkernels-signals")
        self._pending: list[concurrent.futures.Future[None]] = []

    def after(self, cache: Tensor, action: Callable[[], None]) -> None:
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()  # raises what an earlier action did
        self._signal.post(cache, layer=0)
        self._pending.append(self._thread.submit(self._run, next(self._posts), action))

    def _run(self, post: int, action: Callable[[], None]) -> None:
        self._signal.wait(layer=0, step=post)
        action()


_relay = functools.cache(_Relay)
