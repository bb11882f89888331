"""Telling the rows of text from those of images."""

from collections.abc import Iterator

from rtkernels.runtime import INDICES, A, Device, Launch, Op, Spec
from rtkernels.serving import state

THREADS = 512


def modality_rows(token_types: A) -> tuple[A, A, A]:
    """The rows of text and the rows of images, for models that treat them apart.

    `rk.gather_rows(x, text_rows)` takes the text out of a mixed array, and
    `rk.scatter_rows(text, text_rows, x)` puts it back.

    Args:
        token_types: `[tokens]`, int32 or int64: 0 for text, above 0 for images or any other kind,
            and below 0 for padding. Up to 2**24 tokens.

    Returns:
        `text_rows` and `image_rows`, each `[tokens]`, ascending and then padded with -1; and their
        two counts. All are int32.

    Example:
        >>> [a.tolist() for a in rk.serving.modality_rows(xp.asarray([0, 1, 1, 0, 1]))]
        [[0, 3, -1, -1, -1], [1, 2, 4, -1, -1], [2, 3]]
    """
    return ModalityRows.call(token_types)


class ModalityRows(Op):
    token_types: Spec

    def check(self) -> tuple[Spec, ...]:
        (tokens,) = self.token_types.require(INDICES, ("tokens",)).shape
        state.check_count("the length of token_types", tokens, 0, state.MAX_TOKENS)
        return state.new_arrays([(tokens,), (tokens,), (2,)])

    def plan(self, results: tuple[Spec, ...], device: Device) -> Iterator[Launch]:
        *rows, counts = results
        params = dict(vars(self), rows=rows, counts=counts, num_tokens=self.token_types.size)
        yield state.launch("modality_rows", len(rows), dict(THREADS=THREADS), **params)
