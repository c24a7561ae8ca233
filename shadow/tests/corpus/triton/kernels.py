"""Triton kernels. Each parameter's annotation is its type in the compiled signature."""

# Triton's pointer types are values, which mypy does not accept as annotations.
# mypy: disable-error-code="valid-type"

import triton
import triton.language as tl

F32 = tl.pointer_type(tl.float32)
F16 = tl.pointer_type(tl.float16)
BF16 = tl.pointer_type(tl.bfloat16)
I32 = tl.pointer_type(tl.int32)
I64 = tl.pointer_type(tl.int64)


@triton.jit
def add(out: F32, x: F32, y: F32, n: tl.int32) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@triton.jit
def silu_bf16(out: BF16, x: F32, n: tl.int32) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + i, mask=i < n)
    tl.store(out + i, (value * tl.sigmoid(value)).to(tl.bfloat16), mask=i < n)


@triton.jit
def strided_fill(out: I32, n: tl.int32, stride: tl.int64) -> None:
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + i * stride, i, mask=i < n)


@triton.jit
def tile_fill(out: I32, rows: tl.int32, columns: tl.int32, leading: tl.int32) -> None:
    row = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    column = tl.program_id(0) * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + row * leading + column, row + column, mask=(row < rows) & (column < columns))


@triton.jit
def tile_transpose(out: F32, x: F32, rows: tl.int32, columns: tl.int32, leading: tl.int32) -> None:
    row = tl.program_id(1) * 16 + tl.arange(0, 16)
    column = tl.program_id(0) * 16 + tl.arange(0, 16)
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    tile = tl.load(x + row[:, None] * columns + column[None, :], mask=inside)
    tl.store(out + column[:, None] * leading + row[None, :], tl.trans(tile), mask=tl.trans(inside))


@triton.jit
def block_pointer(out: F32, rows: tl.int32, columns: tl.int32, leading: tl.int32) -> None:
    corner = (tl.program_id(1) * 16, tl.program_id(0) * 32)
    block = tl.make_block_ptr(out, (rows, columns), (leading, 1), corner, (16, 32), (1, 0))
    tl.store(block, tl.full((16, 32), 1.5, tl.float32), boundary_check=(0, 1))


@triton.jit
def persistent(out: I32, n: tl.int32) -> None:
    for first in range(tl.program_id(0) * 256, n, tl.num_programs(0) * 256):
        i = first + tl.arange(0, 256)
        tl.store(out + i, i, mask=i < n)


@triton.jit
def row_softmax(out: F32, x: F32, columns: tl.int32, leading: tl.int64) -> None:
    row, column = tl.program_id(0), tl.arange(0, 512)
    value = tl.load(x + row * columns + column, mask=column < columns, other=-float("inf"))
    weight = tl.exp(value - tl.max(value, 0))
    tl.store(out + row * leading + column, weight / tl.sum(weight, 0), mask=column < columns)


@triton.jit
def row_norm(out: F32, x: F32, columns: tl.int32, leading: tl.int64, moments: F32) -> None:
    row = tl.program_id(0)
    x += row * columns
    sums, squares = tl.zeros((128,), tl.float32), tl.zeros((128,), tl.float32)
    for first in range(0, columns, 128):
        column = first + tl.arange(0, 128)
        value = tl.load(x + column, mask=column < columns, other=0.0)
        sums += value
        squares += value * value
    mean = tl.sum(sums, 0) / columns
    scale = tl.rsqrt(tl.sum(squares, 0) / columns - mean * mean + 1e-5)
    tl.store(moments + 2 * row, mean)
    tl.store(moments + 2 * row + 1, scale)
    for first in range(0, columns, 128):
        column = first + tl.arange(0, 128)
        value = tl.load(x + column, mask=column < columns)
        tl.store(out + row * leading + column, (value - mean) * scale, mask=column < columns)


@triton.jit
def running_sum(out: F32, x: F32, columns: tl.int32, leading: tl.int64) -> None:
    row, column = tl.program_id(0), tl.arange(0, 512)
    value = tl.load(x + row * columns + column, mask=column < columns, other=0.0)
    tl.store(out + row * leading + column, tl.cumsum(value, 0), mask=column < columns)


@triton.jit
def atomic_columns(counts: I64, columns: tl.int32, stride: tl.int32) -> None:
    column = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(counts + column * stride, tl.program_id(1).to(tl.int64) + 1, mask=column < columns)


@triton.jit
def product_tile(
    c: F32, a: F32, b: F32, m: tl.int32, n: tl.int32, k: tl.int32, leading: tl.int32, down: tl.int32, across: tl.int32
) -> None:
    row = down * 16 + tl.arange(0, 16)[:, None]
    column = across * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for first in range(0, k, 16):
        inner = first + tl.arange(0, 16)
        left = tl.load(a + row * k + inner[None, :], mask=(row < m) & (inner[None, :] < k), other=0.0)
        right = tl.load(b + inner[:, None] * n + column, mask=(inner[:, None] < k) & (column < n), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + row * leading + column, total, mask=(row < m) & (column < n))


@triton.jit
def matmul_f32(c: F32, a: F32, b: F32, m: tl.int32, n: tl.int32, k: tl.int32, leading: tl.int32) -> None:
    product_tile(c, a, b, m, n, k, leading, tl.program_id(1), tl.program_id(0))


@triton.jit
def matmul_f16(c: F32, a: F16, b: F16, m: tl.int32, n: tl.int32, k: tl.int32, leading: tl.int32) -> None:
    """Runs on tensor cores, with the tiles numbered along one axis."""
    tiles_across = tl.cdiv(n, 16)
    product_tile(c, a, b, m, n, k, leading, tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across)


@triton.jit
def rotate_heads(x: F32, token_stride: tl.int64, head_stride: tl.int32) -> None:
    head = x + tl.program_id(0) * token_stride + tl.program_id(1) * head_stride + tl.arange(0, 32)
    first, second = tl.load(head), tl.load(head + 32)
    tl.store(head, 0.6 * first - 0.8 * second)
    tl.store(head + 32, 0.8 * first + 0.6 * second)


@triton.jit
def embedding(out: F32, table: F32, tokens: I32, leading: tl.int32) -> None:
    column = tl.arange(0, 128)
    token = tl.load(tokens + tl.program_id(0))
    tl.store(out + tl.program_id(0) * leading + column, tl.load(table + token * 128 + column))


@triton.jit
def unflatten(out: I32, n: tl.int32, columns: tl.int32, leading: tl.int32) -> None:
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i // columns * leading + i % columns, i, mask=i < n)


@triton.jit
def cache_write(cache: F32, values: F32, slots: I32) -> None:
    column = tl.arange(0, 128)
    slot = tl.load(slots + tl.program_id(0))
    if slot >= 0:
        tl.store(cache + slot * 128 + column, tl.load(values + tl.program_id(0) * 128 + column))
