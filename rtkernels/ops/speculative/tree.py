"""Drafts that branch. Node 0 of a tree is its root: the last token that is already certain."""

import enum
from collections.abc import Iterator
from typing import Any, TypeAlias

from rtkernels.ops.common.ranges import MAX_INT32, check_range
from rtkernels.ops.common.table import table
from rtkernels.ops.common.tiling import ceil_div
from rtkernels.ops.sampling import check_rows
from rtkernels.ops.speculative.final import (
    MAX_DRAFTS,
    Seed,
    Uniforms,
    check_randomness,
    coins,
    draw_final,
    new_stops,
)
from rtkernels.runtime import INDICES, A, Array, Device, DType, Kernel, Launch, Op, Spec

THREADS = 128


def build_draft_tree(
    parents: A,
    seq_lens: Array,
    *,
    selected: Array | None = None,
    top_k: int | None = None,
    mask_format: str = "bool",
    out: tuple[Array, Array, Array, Array] | None = None,
) -> tuple[A, A, A, A]:
    """The attention mask, positions and links of each request's tree of draft tokens.

    Node 0 is the root, and a tree has at most 1024 nodes. One whose ancestors do not lead to the
    root is padding: it sees only itself, has the root's position, and has no links. Causal
    attention needs each node to come after its parent. Integer arrays are int32 or int64.

    Args:
        parents: `[batch, nodes]`, each node's parent, or -1. With `selected` it is EAGLE's list
            `[batch, groups]`: the candidate that each group of `top_k` candidates are children of.
            Group 0 are the root's.
        seq_lens: `[batch]`: the tokens before the root.
        selected: `[batch, nodes - 1]`: the candidate that each node after the root is.
        top_k: The candidates in a group; needed with `selected`.
        mask_format: "bool" is `[batch * nodes, nodes]`, and "packed" the same as uint8, eight to a
            byte. Both are for `mask_new_keys=True`. "ragged" needs `out`: a flat bool array with
            `nodes` rows of `seq_len + nodes` for each request in turn. Only the last `nodes` of
            each row are written, and no row that lacks room.
        out: Where to write the four results. A packed mask may have spare columns.

    Returns:
        The mask, True for a node and its ancestors; positions `[batch * nodes]`, which are
        `seq_len + depth`; and `[batch, nodes]` each, the first child and the next sibling of every
        node, or -1. New integer arrays are int32.

    Example:
        >>> mask, positions, *links = rk.build_draft_tree(xp.asarray([[-1, 0, 0]]), xp.asarray([9]))
        >>> mask.astype("int32").tolist(), positions.tolist()
        ([[1, 0, 0], [1, 1, 0], [1, 0, 1]], [9, 10, 10])
        >>> [array.tolist() for array in links]
        [[[1, -1, -1]], [[-1, 2, -1]]]
    """
    return BuildDraftTree.call(parents, seq_lens, selected, top_k, mask_format, out)


def verify_draft_tree(
    draft_tokens: A,
    first_child: Array,
    next_sibling: Array,
    target: Array,
    *,
    seed: int | Array | None = None,
    offset: int | Array | None = None,
    uniforms: tuple[Array, Array] | None = None,
    max_depth: int | None = None,
    threshold_single: float = 1.0,
    threshold_sum: float = 1.0,
) -> tuple[A, A, A]:
    """Descend each tree as far as the target accepts, and add one token.

    Given the target's tokens, it goes to the child that has the token. Given probabilities, it
    goes to each child with the probability of its token, and if to none, draws from the other
    tokens. The result then has the target's distribution, unless a threshold is under 1.

    Args:
        draft_tokens: `[batch, nodes]`, int32 or int64; 1 to 1024 nodes. The root's is not used, and
            siblings' differ. A node with a token outside the vocabulary is never accepted.
        first_child: From `build_draft_tree`, like `next_sibling`.
        target: What follows each node. Either tokens, `[batch, nodes]` from `sample`, or
            probabilities, `[batch, nodes, vocabulary]`: float16, bfloat16 or float32, with a sum
            of 1. Tokens take no option but `max_depth`.
        seed: As for `sample`, and so is `offset`.
        uniforms: In their place, your own random numbers from 0 to below 1:
            `[batch, nodes]` to choose among each node's children, and `[batch]` for the last token.
        max_depth: The most drafts to accept, up to 1024; by default `nodes - 1`.
        threshold_single: Also accept a child whose probability is at least this.
        threshold_sum: Accept children as if their probabilities were divided by this.

    Returns:
        Three int32 arrays. The accepted drafts and the final token, `[batch, max_depth + 1]` padded
        with -1. How many drafts were accepted, `[batch]`. And for each of those tokens the node
        that it follows, from the root on: the nodes whose keys and values to keep.

    Example:
        >>> _, _, *links = rk.build_draft_tree(xp.asarray([[-1, 0, 0]]), xp.asarray([9]))
        >>> results = rk.verify_draft_tree(xp.asarray([[0, 5, 6]]), *links, xp.asarray([[6, 7, 8]]))
        >>> [array.tolist() for array in results]
        [[[6, 8, -1]], [1], [[0, 2, -1]]]
    """
    return VerifyDraftTree.call(
        *(draft_tokens, first_child, next_sibling, target, seed, offset, uniforms),
        *(max_depth, threshold_single, threshold_sum),
    )


class MaskFormat(enum.Enum):
    dense = "bool"
    packed = "packed"
    ragged = "ragged"


Tree: TypeAlias = tuple[Spec, Spec, Spec, Spec]


class BuildDraftTree(Op):
    parents: Spec
    seq_lens: Spec
    selected: Spec | None
    top_k: int | None
    mask_format: MaskFormat
    out: Tree | None

    def check(self) -> Tree:
        batch, nodes = self.parents.require(INDICES, ("batch", "nodes")).shape
        self.seq_lens.require(INDICES, (batch,))
        if (self.selected is None) != (self.top_k is None):
            raise ValueError("selected and top_k go together; expected both or neither")
        if self.selected is not None and self.top_k is not None:
            nodes = self.selected.require(INDICES, (batch, "nodes - 1")).shape[1] + 1
            check_range("top_k", self.top_k, 1, MAX_INT32)
        _check_nodes(self.selected or self.parents, nodes)

        def integers(index: int, *shape: int) -> Spec:
            return self.out[index].require(INDICES, shape) if self.out else Spec(shape, DType.int32)

        links = integers(2, batch, nodes), integers(3, batch, nodes)
        return self._check_mask(batch * nodes, nodes), integers(1, batch * nodes), *links

    def _check_mask(self, tokens: int, nodes: int) -> Spec:
        out = self.out[0] if self.out else None
        if self.mask_format is MaskFormat.dense:
            return Spec.result((tokens, nodes), DType.bool, out)
        if self.mask_format is MaskFormat.packed:
            columns = ceil_div(nodes, 8)
            if out is not None and out.ndim == 2:
                columns = max(columns, out.shape[1])
            return Spec.result((tokens, columns), DType.uint8, out)
        if out is None:
            raise ValueError("mask_format is 'ragged', whose size seq_lens decide; expected an out")
        return out.require(DType.bool, ("entries",))

    def plan(self, tree: Tree, device: Device) -> Iterator[Launch]:
        mask, positions, first_child, next_sibling = tree
        (batch, nodes), (step,) = first_child.shape, positions.strides
        yield Launch(
            Kernel(
                "speculative/build_tree.cu",
                THREADS=THREADS,
                MASK_FORMAT=self.mask_format,
                MAX_NODES=MAX_DRAFTS,
            ),
            grid=batch,
            params=dict(
                parents=table(self.parents),
                selected=table(self.selected),
                seq_lens=self.seq_lens,
                mask=mask,
                positions=table(positions.view((batch, nodes), (nodes * step, step))),
                first_child=table(first_child),
                next_sibling=table(next_sibling),
                mask_columns=mask.shape[-1],
                nodes=nodes,
                num_parents=self.parents.shape[1],
                top_k=self.top_k or 1,
            ),
        )


class VerifyDraftTree(Op):
    draft_tokens: Spec
    first_child: Spec
    next_sibling: Spec
    target: Spec
    seed: Seed
    offset: Seed
    uniforms: Uniforms
    max_depth: int | None
    threshold_single: float
    threshold_sum: float

    def check(self) -> tuple[Spec, Spec, Spec]:
        batch, nodes = self.draft_tokens.require(INDICES, ("batch", "nodes")).shape
        _check_nodes(self.draft_tokens, nodes)
        self.first_child.require(INDICES, (batch, nodes))
        self.next_sibling.require(INDICES, (batch, nodes))
        depth = nodes - 1 if self.max_depth is None else self.max_depth
        check_range("max_depth", depth, 0, MAX_DRAFTS)
        if self.target.dtype in INDICES:
            self.target.require(INDICES, (batch, nodes))
            self._refuse_sampling_options()
        else:
            check_rows(self.target, batch, nodes)
            check_randomness(self.seed, self.offset, self.uniforms, self.draft_tokens)
            check_range("threshold_single", self.threshold_single, 0, 1)
            check_range("threshold_sum", self.threshold_sum, 0, 1)
        padded = (batch, depth + 1)
        return Spec(padded, DType.int32), Spec((batch,), DType.int32), Spec(padded, DType.int32)

    def _refuse_sampling_options(self) -> None:
        defaults = dict(seed=None, offset=None, uniforms=None, threshold_single=1, threshold_sum=1)
        for name, default in defaults.items():
            if getattr(self, name) != default:
                raise ValueError(f"{name} is given, but target holds tokens, not probabilities")

    def index_ranges(self) -> Iterator[tuple[Spec, int | None, int | None]]:
        for links in (self.first_child, self.next_sibling):
            yield links, None, links.shape[1] - 1

    def plan(self, results: tuple[Spec, Spec, Spec], device: Device) -> Iterator[Launch]:
        tokens, num_accepted, path = results
        batch, nodes = self.draft_tokens.shape
        probs = None if self.target.dtype in INDICES else self.target
        shared: dict[str, Any] = dict(
            stops=probs and new_stops(batch, max_rejected=nodes),
            coins=coins(self.seed, self.offset, self.uniforms),
            tokens=tokens,
            num_accepted=num_accepted,
        )
        dtype = probs.dtype if probs else DType.float32
        yield Launch(
            Kernel("speculative/walk_tree.cu", THREADS=THREADS, T=dtype, MAX_NODES=MAX_DRAFTS),
            grid=batch,
            params=dict(
                shared,
                drafts=table(self.draft_tokens),
                first_child=table(self.first_child),
                next_sibling=table(self.next_sibling),
                target_tokens=table(None if probs else self.target),
                target_probs=probs,
                path=path,
                threshold_single=self.threshold_single,
                threshold_sum=self.threshold_sum,
                nodes=nodes,
                max_depth=path.shape[1] - 1,
                vocabulary=probs.shape[-1] if probs else MAX_INT32,
            ),
        )
        if probs:
            yield from draw_final(probs, None, **shared)


def _check_nodes(array: Spec, nodes: int) -> None:
    if not 0 < nodes <= MAX_DRAFTS:
        raise ValueError(f"{array.name} makes trees of {nodes} nodes; expected 1 to {MAX_DRAFTS}")
