"""The loader that decodes codes, as A, on their way from a stage into registers.

The four lanes of a quad have the same rows. So each loads the factors for another stretch of K, and shuffles
share them out. That takes a quarter of the work, and gives the loads up to four K tiles to arrive.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count, product

from gemmsmith import lang
from gemmsmith.kernels import batches
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.epilogue.store import swizzled
from gemmsmith.kernels.operands.decoders import Decoder, Factors, FactorsAhead, ScaleRegion, decoder_for, kept
from gemmsmith.kernels.operands.lookup import MOST_SHARED_COLUMNS, Codes
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import FIRST_WARPGROUP_BARRIER, TABLE_BARRIER, Block
from gemmsmith.kernels.sm90.parts import Work
from gemmsmith.kernels.sm90.register_mainloop import UNIT, Fragments
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang import U8, U16, U32, Arguments, Index, Registers, Shared, Value, Var, when

# Columns of accumulators that leave registers for addresses, with one main loop and with one for each width
_ROOMY, _ROOMY_WITH_WIDTHS = 128, 96


class DecodedOperand:
    def __init__(self, block: Block, codes: Codes, args: Arguments, batch: Batches) -> None:
        t, self.block = block.tiling, block
        names = t.operand_names[: t.a_count]
        self.decoders = [decoder_for(name, codes, t.types.b, args) for name in names]
        self.factors = lang.shared(t.factor_bytes, align=16) if t.factor_bytes else None
        self.matrix_strides = [batch.strides(f"{name}_matrix") for name in names]

    def begin(self, first_work: Work | None) -> None:
        """Copy any tables, or leave that until the first tile's scales are on their way too."""
        can_wait = first_work and self.decoders[0].table and not self.block.tiling.ping_pong
        self.lacks_tables = Var(1) if can_wait else None
        if not can_wait:
            self._copy_tables()

    def _copy_tables(self) -> None:
        consumers, tables = self.block.tiling.consumers, [x.table for x in self.decoders if x.table]
        if not tables:
            return
        fillers = 256 if consumers > 1 and tables[0].codes.bits > 2 else 128
        # Only whole warps branch. Lanes that went apart would cost the main loop its uniform registers.
        with when(self.block.warp < fillers // 32):
            for table in tables:
                table.write(table.read(fillers))
        lang.sync_threads(TABLE_BARRIER, 128 * consumers)

    def fragments(self, top: Place, work: Work) -> Fragments:
        t, codes = self.block.tiling, self.decoders[0].codes
        fragments = (_TransposedFragments if codes.is_transposed else _Fragments)(self, top, work)
        has_little_time = codes.span < (MMA_M if codes.is_transposed else t.block_k)  # for scales to load
        if has_little_time and not t.prefetches_scales:
            self.prefetch(work, self.block.thread, 128 * t.consumers)
        if self.lacks_tables is not None:
            with when(self.lacks_tables > 0):
                self._copy_tables()
            self.lacks_tables.set(0)
        return fragments

    def prefetch(self, work: Work, thread: Value, threads: int) -> None:
        t, corner = self.block.tiling, work.corner()
        k, depth = lang.lift(work.first_k_tile) * t.block_k, work.k_tiles * t.block_k
        for decoder, strides in zip(self.decoders, self.matrix_strides, strict=True):
            region = ScaleRegion(batches.offset(corner.batch, strides), corner.row, t.block_m, k, k + depth)
            if decoder.codes.is_transposed:
                region = ScaleRegion(region.matrix, k, depth, corner.row, corner.row + t.block_m)
            decoder.prefetch(region, thread, threads)
            if decoder.table:
                decoder.table.prefetch(thread)


class _QuadFactors:
    """One left operand's factors. A stretch of K has one scale, and lies within one K tile."""

    def __init__(self, block: Block, decoder: Decoder, matrix: Value, row: Value, work: Work) -> None:
        t, self.lane, self.first = block.tiling, block.thread % 32, work.first_k_tile
        self.block_k, self.stretch = t.block_k, min(decoder.codes.span, t.block_k)
        self.period = max(1, 4 * self.stretch // t.block_k)  # the K tiles that one round of loads covers
        may_share_sm = bool(t.trimmed) and t.block_n <= MOST_SHARED_COLUMNS
        roomy = _ROOMY if work.columns is None or t.widths else _ROOMY_WITH_WIDTHS
        self.keeps = t.a_count * t.mma_tiles * t.block_n <= roomy and not may_share_sm
        self.quad_k, self.quad = self.lane % 4 * self.stretch, self.lane & 28
        if self.keeps:
            self.quad_k, self.quad = kept(self.quad_k), kept(self.quad)
        downs, alongs = range(0, t.mma_tiles * MMA_M, MMA_M), range(0, t.block_k, 4 * self.stretch)
        self.ahead = FactorsAhead(
            decoder, matrix, row, downs, alongs, self._own_k(lang.lift(self.first)), keeps=self.keeps
        )
        words = range(1 + decoder.codes.has_zero_points)
        self.held = {(down, x): [Var(0, U32) for _ in words] for down in downs for x in alongs}

    def _own_k(self, k_tile: Value) -> Value:
        return k_tile * self.block_k + self.quad_k

    def advance(self, k_tile: Value) -> None:
        turn = (k_tile - self.first) % self.period
        with when(turn == 0) if self.period > 1 else nullcontext():
            for place, factors in self.ahead.take().items():
                for register, value in zip(self.held[place], factors, strict=False):
                    register.set(value)  # type: ignore[arg-type]
            self.ahead.fetch(self._own_k(k_tile + self.period))
        self.source = self.quad + turn * (self.block_k // self.stretch)
        self.shuffled: dict[tuple[int, int], Factors] = {}

    def at(self, down: int, k: int) -> Factors:
        """Return the factors of the rows `down` and 8 below it, at `k` in this K tile."""
        place = down, k // self.stretch
        if place not in self.shuffled:
            words = self.held[down, k - k % (4 * self.stretch)]
            self.shuffled[place] = Factors(*[lang.shuffle(x, self.source + place[1] % 4) for x in words])
        return self.shuffled[place]


class _Fragments(Fragments):
    def __init__(self, operand: DecodedOperand, top: Place, work: Work) -> None:
        self.tiling, self.decoders, tile = operand.block.tiling, operand.decoders, operand.block.warp_tile
        self.factors = [
            _QuadFactors(operand.block, decoder, batches.offset(top.batch, strides), top.row, work)
            for decoder, strides in zip(operand.decoders, operand.matrix_strides, strict=True)
        ]
        lane, codes = tile.thread % 32, operand.decoders[0].codes
        self.codes, self.width, self.quad = codes, self.tiling.left.row_bytes, (lane % 4).view(U32)
        # Interleaved codes have each lane's share in a word of its own, which ldmatrix delivers.
        row, byte = tile.lane_row(lane), lane % 4 // 2 * 4 if codes.bits == 8 else lang.lift(0)
        row, byte = (lane % 16, lane & 16) if codes.is_interleaved else (row, byte)
        self.byte = swizzled(Shared(0, U8), self.width, tile.first_row(0) + row, byte).address
        self.byte = kept(self.byte) if self.factors[0].keeps else self.byte

    def advance(self, k_tile: Value) -> None:
        self.matrices: dict[tuple[int, int], Registers] = {}
        self.loaded: dict[tuple[int, int], list[tuple[Value, Index]]] = {}
        for factors in self.factors:
            factors.advance(k_tile)

    def corrections(self) -> list[Value]:
        each = (x.ahead.correction() for x in self.factors)
        return [x for x in each if x is not None for _ in range(self.tiling.mma_tiles)]

    def load_ahead(self, stage: Shared, mma_tile: int, k: int) -> None:
        """Load the codes, and look them up if there is a table."""
        operand, own = divmod(mma_tile, self.tiling.mma_tiles)
        top, table = operand * self.tiling.block_m + own * MMA_M, self.decoders[operand].table
        codes = [x for half in range(2) for x in self._codes(stage, top, half, k)]
        self.loaded[mma_tile, k] = [(table.pair(word, pair) if table else word, pair) for word, pair in codes]

    def fill(self, fragments: Sequence[Registers], stage: Shared, mma_tile: int, k: int) -> None:
        if (mma_tile, k) not in self.loaded:
            self.load_ahead(stage, mma_tile, k)
        operand, own = divmod(mma_tile, self.tiling.mma_tiles)
        decoder, places = self.decoders[operand], product(range(2), range(4))
        for (half, i), (word, pair) in zip(places, self.loaded[mma_tile, k], strict=True):
            factors = self.factors[operand].at(own * MMA_M, k + 8 * i).of_row(half)
            value = decoder.scaled(word, factors) if decoder.table else decoder.of_word(word, pair, factors)
            fragments[i // 2][i % 2 * 2 + half] = value

    def _codes(self, stage: Shared, top: int, half: int, k: int) -> list[tuple[Value, Index]]:
        """Return the word and the pair in it for this lane's two of each 8 codes, for the 32 from `k` on."""
        bits = self.codes.bits

        def words(down: int, column: int) -> Shared:
            # With the stage inside the xor, the compiler can't keep a register for each place.
            return Shared((stage.address + self.byte ^ column * bits // 8) + down * self.width, U32)

        if self.codes.is_interleaved:
            chunk = 128 // bits  # columns, in 16 bytes. One load brings two chunks of 16 rows.
            # 4-bit codes take so few registers that all are loaded at once, and only the first is waited for.
            for column in range(0, self.tiling.block_k, 2 * chunk) if bits == 4 else [k]:
                if (top, column) not in self.matrices:
                    self.matrices[top, column] = lang.load_matrices(words(top, column))
            loaded = self.matrices[top, k - k % (2 * chunk)]
            return [(loaded[x // chunk % 2 * 2 + half], x % chunk // 8) for x in range(k, k + UNIT, 8)]
        if bits == 8:
            return [(words(top + 8 * half, k + x)[i], self.quad % 2) for x in (0, 16) for i in (0, 2)]
        pairs = [self.quad] if bits == 4 else [self.quad, self.quad + 4]
        return [(word, pair) for word in words(top + 8 * half, k).load_vector(0, bits) for pair in pairs]


class _TransposedFragments(Fragments):
    """K runs down the weight's rows, so a lane makes each pair of codes from the words of two rows.

    A warp's 16 columns lie in one group, and each row has a scale of its own. The warps that have the same
    group are a team. Each loads the factors of 64 rows, and they exchange them in shared memory.
    """

    def __init__(self, operand: DecodedOperand, top: Place, work: Work) -> None:
        t, tile = operand.block.tiling, operand.block.warp_tile
        (self.decoder,), (strides,), self.block_k = operand.decoders, operand.matrix_strides, t.block_k
        lane, team = tile.thread % 32, min(4, self.decoder.codes.span // 16)
        self.first, self.column, self.width = work.first_k_tile, top.row, t.left.row_bytes
        self.rows = max(64 * team, t.block_k)  # that one round of loads covers
        self.own_row, downs = tile.warp % team * 64 + 2 * lane, range(0, self.rows, 64 * team)
        matrix, row = batches.offset(top.batch, strides), self.first * t.block_k + self.own_row
        self.ahead = FactorsAhead(self.decoder, matrix, row, downs, [0], self.column)
        self.sync = partial(lang.sync_threads, FIRST_WARPGROUP_BARRIER + tile.warpgroup, 128)
        assert operand.factors
        words = 1 + self.decoder.codes.has_zero_points
        self.shared = [
            operand.factors.view(U16) + (tile.warp // team * words + x) * self.rows for x in range(words)
        ]
        self.line = lane // 8 * 8
        row, column = tile.warpgroup * t.block_k + tile.lane_col(lane), tile.warp % 4 * 16 + lane // 4
        self.words = [
            (swizzled(Shared(0, U8), self.width, row, byte).address, turn, pairs)
            for byte, turn, pairs in self.decoder.codes.column_words(column)
        ]

    def advance(self, k_tile: Value) -> None:
        self.loaded: dict[int, list[list[Value]]] = {}
        self.skipped = (k_tile - self.first) * self.block_k % self.rows
        with when(self.skipped == 0) if self.rows > self.block_k else nullcontext():
            self.ahead.move_to(row := k_tile * self.block_k + self.own_row)
            self.sync()  # or the stores replace what another warp has yet to read
            for (down, _), factors in self.ahead.take().items():
                for memory, value in zip(self.shared, (x for x in factors if x is not None), strict=True):
                    (memory + (self.own_row + down)).view(U32)[0] = value
            self.sync()
            self.ahead.move_to(row + self.rows)
            self.ahead.fetch(self.column)

    def corrections(self) -> list[Value]:
        return [] if (factor := self.ahead.correction()) is None else [factor]

    def load_ahead(self, stage: Shared, mma_tile: int, k: int) -> None:
        for row, (byte, _, _) in product(range(k, k + UNIT, 8), self.words):
            pair = [(stage + (byte + (row + x) * self.width)).view(U32)[0] for x in range(2)]
            self.loaded.setdefault(row, []).append(pair)

    def fill(self, fragments: Sequence[Registers], stage: Shared, mma_tile: int, k: int) -> None:
        if k not in self.loaded:
            self.load_ahead(stage, mma_tile, k)
        # All the rows of each matrix have one address, so every quad gets the same 8 factors.
        shared = [lang.load_matrices(x + (self.skipped + self.line + k)) for x in self.shared]
        for i in range(UNIT // 8):
            factors, places = Factors(*[x[i] for x in shared]), count(i % 2 * 2)
            for (upper, lower), (_, turn, pairs) in zip(self.loaded[k + 8 * i], self.words, strict=True):
                word = self.decoder.codes.paired(upper, lower, turn)
                for pair in pairs:
                    fragments[i // 2][next(places)] = self.decoder.of_word(word, pair, factors)
