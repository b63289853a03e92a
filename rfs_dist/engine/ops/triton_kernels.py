"""The Triton kernels, which compute in float32.

Tensors are contiguous, unless a stride argument gives the distance between their rows. Offsets are
64-bit, since a KV cache or a batch can exceed 2^31 elements. An argument that differs between
batches is `do_not_specialize`, or always a multiple of 16, so that a run compiles each kernel once.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a fully masked block gives 0 and not NaN


@triton.jit
def _compute_scores(
    query: tl.tensor, key: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor
) -> tl.tensor:
    """Return the attention scores in base 2, for `exp2`."""
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * LOG2_E)
    if soft_cap is not None:
        cap = soft_cap * LOG2_E
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
    return scores


@triton.jit
def _update_softmax(
    scores: tl.tensor,
    is_visible: tl.tensor,
    value: tl.tensor,
    running_max: tl.tensor,
    running_sum: tl.tensor,
    accumulator: tl.tensor,
) -> tl.tensor:
    """Return the last three arguments, updated with one block of `scores` and `value`."""
    scores = tl.where(is_visible, scores, float("-inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
    accumulator *= rescale[:, None]
    accumulator = tl.dot(probs.to(value.dtype), value, accumulator, input_precision="ieee")
    return new_max, running_sum * rescale + tl.sum(probs, 1), accumulator


@triton.jit(do_not_specialize=["start_row", "num_keys"])
def tree_attention(
    queries: tl.tensor,  # (rows, num_heads, head_dim), overwritten with the output
    keys: tl.tensor,  # (slots, num_kv_heads, head_dim)
    values: tl.tensor,
    key_offsets: tl.tensor,  # these three as in `AttentionTiles`
    key_table: tl.tensor,
    positions: tl.tensor,
    start_row: tl.tensor,
    num_keys: tl.tensor,
    query_stride: tl.tensor,
    kv_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,  # or None
    soft_cap: tl.tensor,  # or None
    sinks: tl.tensor,  # or None
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute one tile of `BLOCK_H` heads of a group, with an online softmax over its keys."""
    BLOCK_M: tl.constexpr = TILE_SIZE * BLOCK_H
    # A tile's heads are adjacent programs, so they share its keys in the GPU's cache.
    tile, first_head = (
        tl.program_id(0) // (NUM_HEADS // BLOCK_H),
        tl.program_id(0) % (NUM_HEADS // BLOCK_H) * BLOCK_H,
    )
    rows = tile * TILE_SIZE + tl.arange(0, BLOCK_M) % TILE_SIZE
    heads = first_head + tl.arange(0, BLOCK_M) // TILE_SIZE
    kv_offset = first_head // (NUM_HEADS // NUM_KV_HEADS) * HEAD_DIM
    columns = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    column_mask = columns < HEAD_DIM
    query_pointers = (
        queries + (rows.to(tl.int64) * query_stride + heads * HEAD_DIM)[:, None] + columns
    )
    query = tl.load(query_pointers, column_mask, 0)
    rows += start_row
    key_offsets += tile + start_row // TILE_SIZE
    entry_end = tl.load(key_offsets + 1)

    running_max = tl.full((BLOCK_M,), MIN_SCORE, tl.float32)
    running_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, PADDED_HEAD_DIM), tl.float32)
    for entry_start in range(tl.load(key_offsets), entry_end, BLOCK_N):
        entries = entry_start + tl.arange(0, BLOCK_N)
        entry_mask = entries < entry_end
        slots = tl.load(key_table + entries, entry_mask, 0).to(tl.int64)
        offsets = slots[:, None] * kv_stride + kv_offset + columns
        key = tl.load(keys + offsets, column_mask, 0)
        scores = _compute_scores(query, key, scale, soft_cap)

        start_rows = tl.load(key_table + num_keys + entries, entry_mask, 0)
        end_rows = tl.load(key_table + 2 * num_keys + entries, entry_mask, 0)
        is_visible = (rows[:, None] >= start_rows[None, :]) & (rows[:, None] < end_rows[None, :])
        if window is not None:
            key_positions = tl.load(key_table + 3 * num_keys + entries, entry_mask, 0)
            is_visible &= tl.load(positions + rows)[:, None] - key_positions[None, :] < window
        value = tl.load(values + offsets, column_mask, 0)
        running_max, running_sum, accumulator = _update_softmax(
            scores, is_visible, value, running_max, running_sum, accumulator
        )
    if sinks is not None:
        running_sum += tl.exp2(tl.load(sinks + heads).to(tl.float32) * LOG2_E - running_max)
    output = accumulator * (1 / running_sum)[:, None]
    tl.store(query_pointers, output.to(query.dtype), column_mask)


@triton.jit(do_not_specialize=["num_queries", "max_blocks"])
def paged_attention(
    queries: tl.tensor,  # (sequences, num_queries, num_heads, head_dim)
    keys: tl.tensor,  # (blocks, num_kv_heads, KV_BLOCK_SIZE, head_dim)
    values: tl.tensor,
    block_tables: tl.tensor,  # (sequences, max_blocks)
    positions: tl.tensor,  # (sequences, num_queries), ascending
    partial_outputs: tl.tensor,  # (sequences, num_queries, num_heads, splits, head_dim), float32
    partial_statistics: tl.tensor,  # likewise, ending in (splits, 2): the maximum and the sum
    num_queries: tl.tensor,
    max_blocks: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,  # or None
    soft_cap: tl.tensor,  # or None
    GROUP_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # divides KV_BLOCK_SIZE
) -> None:
    """Attend to one split of one KV head, for a tile of a sequence's queries and their heads."""
    kv_head, tile = tl.program_id(0) % NUM_KV_HEADS, tl.program_id(0) // NUM_KV_HEADS
    split, sequence = tl.program_id(1), tl.program_id(2)
    positions += sequence * num_queries
    length = tl.load(positions + num_queries - 1).to(tl.int32) + 1
    start = split * SPLIT_SIZE
    if start >= length:
        return
    end = tl.minimum(start + SPLIT_SIZE, length)
    if window is not None:
        start = tl.maximum(start, tl.load(positions).to(tl.int32) + 1 - window)

    tile_rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = tile_rows < num_queries * GROUP_SIZE
    query_positions = tl.load(positions + tile_rows // GROUP_SIZE, row_mask, 0).to(tl.int32)
    rows = sequence.to(tl.int64) * num_queries + tile_rows // GROUP_SIZE
    heads = kv_head * GROUP_SIZE + tile_rows % GROUP_SIZE
    columns = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    query_mask = row_mask[:, None] & (columns < HEAD_DIM)
    query = tl.load(
        queries + (rows * query_stride + heads * HEAD_DIM)[:, None] + columns, query_mask, 0
    )

    running_max = tl.full((BLOCK_M,), MIN_SCORE, tl.float32)
    running_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, PADDED_HEAD_DIM), tl.float32)
    slots = tl.arange(0, BLOCK_N)
    for first_position in range(start // BLOCK_N * BLOCK_N, end, BLOCK_N):
        block_id = tl.load(block_tables + sequence * max_blocks + first_position // KV_BLOCK_SIZE)
        first_slot = (block_id.to(tl.int64) * NUM_KV_HEADS + kv_head) * KV_BLOCK_SIZE
        first_slot += first_position % KV_BLOCK_SIZE
        offsets = first_slot * HEAD_DIM + (slots[:, None] * HEAD_DIM + columns)
        key_positions = first_position + slots
        is_written = (key_positions[:, None] < length) & (columns < HEAD_DIM)
        scores = _compute_scores(query, tl.load(keys + offsets, is_written, 0), scale, soft_cap)
        distances = query_positions[:, None] - key_positions[None, :]
        is_visible = distances >= 0
        if window is not None:
            is_visible &= distances < window
        value = tl.load(values + offsets, is_written, 0)
        running_max, running_sum, accumulator = _update_softmax(
            scores, is_visible, value, running_max, running_sum, accumulator
        )
    partials = (rows * (NUM_KV_HEADS * GROUP_SIZE) + heads) * tl.num_programs(1) + split
    tl.store(partial_outputs + partials[:, None] * HEAD_DIM + columns, accumulator, query_mask)
    tl.store(partial_statistics + 2 * partials, running_max, row_mask)
    tl.store(partial_statistics + 2 * partials + 1, running_sum, row_mask)


@triton.jit(do_not_specialize=["num_splits"])
def merge_attention_splits(
    output: tl.tensor,  # (rows, NUM_HEADS, HEAD_DIM)
    partial_outputs: tl.tensor,  # these three as in `paged_attention`
    partial_statistics: tl.tensor,
    positions: tl.tensor,
    num_splits: tl.tensor,
    output_stride: tl.tensor,
    sinks: tl.tensor,  # or None
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Merge the splits of a tile of one row's heads, in an order that ignores the batch."""
    row, heads = tl.program_id(0), tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    vectors, columns = row.to(tl.int64) * NUM_HEADS + heads, tl.arange(0, PADDED_HEAD_DIM)[None, :]
    head_mask = heads < NUM_HEADS
    mask = head_mask[:, None] & (columns < HEAD_DIM)
    running_max = tl.full((BLOCK_M,), MIN_SCORE, tl.float32)
    running_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, PADDED_HEAD_DIM), tl.float32)
    for split in range(tl.load(positions + row).to(tl.int32) // SPLIT_SIZE + 1):
        partials = vectors * num_splits + split
        split_max = tl.load(partial_statistics + 2 * partials, head_mask, 0)
        split_sum = tl.load(partial_statistics + 2 * partials + 1, head_mask, 1)
        split_output = tl.load(partial_outputs + partials[:, None] * HEAD_DIM + columns, mask, 0)
        new_max = tl.maximum(running_max, split_max)
        rescale, weight = tl.exp2(running_max - new_max), tl.exp2(split_max - new_max)
        accumulator = accumulator * rescale[:, None] + split_output * weight[:, None]
        running_max, running_sum = new_max, running_sum * rescale + split_sum * weight
    if sinks is not None:
        sink_scores = tl.load(sinks + heads, head_mask, 0).to(tl.float32) * LOG2_E
        running_sum += tl.exp2(sink_scores - running_max)
    result = (accumulator * (1 / running_sum)[:, None]).to(output.dtype.element_ty)
    tl.store(
        output + row.to(tl.int64) * output_stride + heads[:, None] * HEAD_DIM + columns,
        result,
        mask,
    )


@triton.jit(do_not_specialize=["num_rows"])
def add_and_norm(
    x: tl.tensor,  # (rows, hidden_size)
    update: tl.tensor,  # or None; added to `x`, in place
    output: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    PADDED_HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, PADDED_HIDDEN_SIZE)[None, :]
    offsets, mask = rows * HIDDEN_SIZE + columns, (rows < num_rows) & (columns < HIDDEN_SIZE)
    hidden_states = tl.load(x + offsets, mask, 0)
    if update is not None:
        hidden_states += tl.load(update + offsets, mask, 0)
        tl.store(x + offsets, hidden_states, mask)
    upcast = hidden_states.to(tl.float32)
    upcast *= tl.rsqrt(tl.sum(upcast * upcast, 1) / HIDDEN_SIZE + eps)[:, None]
    upcast *= tl.load(scale + columns, columns < HIDDEN_SIZE, 0).to(tl.float32)
    tl.store(output + offsets, upcast.to(hidden_states.dtype), mask)


@triton.jit
def _norm_and_rotate_halves(
    pointers: tl.tensor,  # to the first half of each vector
    mask: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF_DIM: tl.constexpr,
) -> tl.tensor:
    first_half = tl.load(pointers, mask, 0).to(tl.float32)
    second_half = tl.load(pointers + HALF_DIM, mask, 0).to(tl.float32)
    if scale is not None:
        sum_of_squares = tl.sum(first_half * first_half + second_half * second_half, 1)
        inverse_rms = tl.rsqrt(sum_of_squares / (2 * HALF_DIM) + eps)[:, None]
        column_mask = columns < HALF_DIM
        first_half *= inverse_rms * tl.load(scale + columns, column_mask, 0).to(tl.float32)
        second_scale = scale + HALF_DIM
        second_half *= inverse_rms * tl.load(second_scale + columns, column_mask, 0).to(tl.float32)
    if cos is not None:
        rope_offsets = rows * HALF_DIM + columns
        cosine, sine = tl.load(cos + rope_offsets, mask, 0), tl.load(sin + rope_offsets, mask, 0)
        first_half, second_half = (
            first_half * cosine - second_half * sine,
            second_half * cosine + first_half * sine,
        )
    return first_half.to(pointers.dtype.element_ty), second_half.to(pointers.dtype.element_ty)


@triton.jit(
    do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["block_ids", "block_offsets"]
)
def norm_and_rotate(
    queries: tl.tensor,  # (rows, NUM_HEADS, 2 * HALF_DIM), in place
    keys: tl.tensor,  # (rows, NUM_KV_HEADS, 2 * HALF_DIM), in place unless there is a cache
    values: tl.tensor,
    query_scale: tl.tensor,  # or None, for no norm
    query_eps: tl.tensor,
    key_scale: tl.tensor,
    key_eps: tl.tensor,
    cos: tl.tensor,  # (rows, HALF_DIM); or None, for no rotation
    sin: tl.tensor,
    key_cache: tl.tensor,  # as in `paged_attention`; or None, like the next three
    value_cache: tl.tensor,
    block_ids: tl.tensor,  # (rows,)
    block_offsets: tl.tensor,
    num_rows: tl.tensor,
    query_stride: tl.tensor,
    kv_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    PADDED_HALF_DIM: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The first programs take the queries, and the others the keys and the values."""
    columns = tl.arange(0, PADDED_HALF_DIM)[None, :]
    num_query_programs = tl.cdiv(num_rows * NUM_HEADS, BLOCK_M)
    if tl.program_id(0) < num_query_programs:
        vectors = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        rows, heads = (vectors // NUM_HEADS).to(tl.int64), vectors % NUM_HEADS
        mask = (rows < num_rows) & (columns < HALF_DIM)
        pointers = queries + rows * query_stride + heads * (2 * HALF_DIM) + columns
        first_half, second_half = _norm_and_rotate_halves(
            pointers, mask, rows, columns, query_scale, query_eps, cos, sin, HALF_DIM
        )
    else:
        vectors = (tl.program_id(0) - num_query_programs) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        rows, heads = (vectors // NUM_KV_HEADS).to(tl.int64), vectors % NUM_KV_HEADS
        mask = (rows < num_rows) & (columns < HALF_DIM)
        offsets = rows * kv_stride + heads * (2 * HALF_DIM) + columns
        pointers = keys + offsets
        first_half, second_half = _norm_and_rotate_halves(
            pointers, mask, rows, columns, key_scale, key_eps, cos, sin, HALF_DIM
        )
        if key_cache is not None:
            slots = (
                tl.load(block_ids + rows, rows < num_rows, 0) * NUM_KV_HEADS + heads
            ) * KV_BLOCK_SIZE
            slots += tl.load(block_offsets + rows, rows < num_rows, 0)
            cache_offsets = slots * (2 * HALF_DIM) + columns
            pointers = key_cache + cache_offsets
            for start in tl.static_range(0, 2 * HALF_DIM, HALF_DIM):
                value = tl.load(values + offsets + start, mask, 0)
                tl.store(value_cache + cache_offsets + start, value, mask)
    tl.store(pointers, first_half, mask)
    tl.store(pointers + HALF_DIM, second_half, mask)


@triton.jit(do_not_specialize=["num_rows"])
def swiglu(
    gate: tl.tensor,  # (rows, size), overwritten with `silu(gate) * up`
    up: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    num_column_blocks = tl.cdiv(size, BLOCK_N)
    rows = tl.program_id(0) // num_column_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % num_column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = rows.to(tl.int64) * stride + columns, (rows < num_rows) & (columns < size)
    upcast = tl.load(gate + offsets, mask, 0).to(tl.float32)
    upcast *= tl.sigmoid(upcast) * tl.load(up + offsets, mask, 0).to(tl.float32)
    tl.store(gate + offsets, upcast.to(gate.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["vocab_size"])
def logsumexp(
    logits: tl.tensor,  # (vocab_size, states)
    output: tl.tensor,  # (splits, states), float32
    vocab_size: tl.tensor,
    num_states: tl.tensor,
    SPLIT_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reduce each split of the vocabulary separately, so that few states still fill a GPU."""
    states, split = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    running_max = tl.full((BLOCK_N,), MIN_SCORE, tl.float32)
    running_sum = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, SPLIT_SIZE, BLOCK_M):
        tokens = split * SPLIT_SIZE + start + tl.arange(0, BLOCK_M)[:, None]
        mask = (tokens < vocab_size) & (states[None, :] < num_states)
        offsets = tokens.to(tl.int64) * num_states + states[None, :]
        upcast = tl.load(logits + offsets, mask, float("-inf")).to(tl.float32)
        new_max = tl.maximum(running_max, tl.max(upcast, 0))
        rescale = tl.exp(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(tl.exp(upcast - new_max[None, :]), 0)
        running_max = new_max
    state_mask = states < num_states
    result = running_max + tl.log(tl.where(state_mask, running_sum, 1))
    tl.store(output + split.to(tl.int64) * num_states + states, result, state_mask)


@triton.jit
def top_p_cutoff(
    probs: tl.tensor,  # (rows, vocab_size), float32
    output: tl.tensor,  # (rows,)
    top_p: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """Find the largest cutoff that keeps a mass of `top_p`, without sorting.

    A probability has 30 significant bits, which are ordered as the value is. Each pass over the
    row determines three of the cutoff's.
    """
    probs += tl.program_id(0).to(tl.int64) * vocab_size
    cutoff_bits = tl.zeros((), tl.int32)
    for pass_index in range(10):
        candidates = cutoff_bits + (tl.arange(0, 8) << (27 - 3 * pass_index))
        masses = tl.zeros((8, BLOCK_N), tl.float32)
        for start in range(0, vocab_size, BLOCK_N):
            tokens = start + tl.arange(0, BLOCK_N)[None, :]
            block = tl.load(probs + tokens, tokens < vocab_size, 0)
            masses += tl.where(block.to(tl.int32, bitcast=True) >= candidates[:, None], block, 0)
        cutoff_bits = tl.max(tl.where(tl.sum(masses, 1) >= top_p, candidates, cutoff_bits), 0)
    tl.store(output + tl.program_id(0), cutoff_bits.to(tl.float32, bitcast=True))
