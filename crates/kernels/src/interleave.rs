//! Quantised weights rearranged so that one vector holds a piece of each of eight rows: a *tile*.
//!
//! A lane is then an output. A matmul sums no lanes, and one multiplication applies the scales of eight rows. The bits
//! of a tile stay within it, so a matrix is rearranged where it lies. Rows after the last whole tile stay as they were.

use std::{ops::Range, sync::LazyLock};

use bytemuck::{cast, cast_slice_mut};

use crate::{
    CodeKind, Cpu, Factors, Matrix, Quantized,
    cpu::GRAIN,
    matrix::Values,
    quantized::BLOCK,
    scratch::Scratch,
    simd::{LANES, Vector, vectorised},
};

/// Rows in a tile.
pub(crate) const TILE: usize = LANES;
/// Bytes in a word from each row.
const VECTOR: usize = TILE * size_of::<u32>();

/// What the rows of an array hold, and so the pieces in which they take turns.
#[derive(Debug, Clone, Copy)]
pub enum Pieces {
    /// They take turns by the word. In a block of any width but four, the even codes then make one bit stream in the
    /// low halves of its words, and the odd codes another in the high halves, so that one shift finds two neighbours.
    Codes { bits: usize },
    /// Scales or biases of this many bytes each.
    Factors { size: usize },
    /// Records of [`Factors::Multiples`], field by field.
    Multiples { span: usize },
}

impl Cpu {
    /// Whether matmuls are faster with interleaved weights.
    pub fn prefers_tiles(&self) -> bool {
        self.always_rounds
    }

    /// Interleaves the same array of each of some matrices.
    pub fn interleave(&self, arrays: Vec<&mut [u8]>, row_bytes: usize, pieces: Pieces) {
        let mut tiles: Vec<_> = arrays.into_iter().flat_map(|bytes| bytes.chunks_exact_mut(TILE * row_bytes)).collect();
        self.for_each(&mut tiles, GRAIN.div_ceil(row_bytes), &|tile| {
            let mut scratch = Scratch::new(tile.len().div_ceil(size_of::<f32>()));
            let rows = &mut cast_slice_mut(&mut scratch)[..tile.len()];
            rows.copy_from_slice(tile);
            vectorised!(self.isa, V => pieces.rearrange::<V>(rows, tile, true));
        });
    }
}

impl Pieces {
    /// From rows to a tile if `interleaves`, and otherwise back. `from` is spoilt.
    #[inline(always)]
    fn rearrange<V: Vector>(self, from: &mut [u8], to: &mut [u8], interleaves: bool) {
        match self {
            Self::Codes { bits } => V::enter(
                #[inline(always)]
                || {
                    if interleaves {
                        transpose_words::<V>(from, to, true);
                    }
                    if bits != 4 {
                        regroup_codes(if interleaves { to } else { from }, bits, interleaves);
                    }
                    if !interleaves {
                        transpose_words::<V>(from, to, false);
                    }
                },
            ),
            Self::Factors { size } => transpose_fields(from, to, &[size], interleaves),
            Self::Multiples { span } => {
                let mut sizes = [1; 17];
                sizes[0] = 2;
                transpose_fields(from, to, &sizes[..1 + span], interleaves);
            }
        }
    }
}

#[inline(always)]
fn transpose_words<V: Vector>(from: &[u8], to: &mut [u8], interleaves: bool) {
    let row_bytes = from.len() / TILE;
    let whole = row_bytes / VECTOR * VECTOR;
    for start in (0..whole).step_by(VECTOR) {
        let places = |is_tile, index| if is_tile { start * TILE + index * VECTOR } else { index * row_bytes + start };
        let mut vectors = [V::zero(); TILE];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = bytemuck::pod_read_unaligned(&from[places(!interleaves, index)..][..VECTOR]);
        }
        for (index, vector) in V::transpose(vectors).iter().enumerate() {
            to[places(interleaves, index)..][..VECTOR].copy_from_slice(bytemuck::bytes_of(vector));
        }
    }
    for start in (whole..row_bytes).step_by(size_of::<u32>()) {
        transpose_field::<4>(from, to, start, interleaves);
    }
}

/// Each row is these fields over and over.
fn transpose_fields(from: &[u8], to: &mut [u8], sizes: &[usize], interleaves: bool) {
    let mut start = 0;
    while start < from.len() / TILE {
        for &size in sizes {
            match size {
                1 => transpose_field::<1>(from, to, start, interleaves),
                2 => transpose_field::<2>(from, to, start, interleaves),
                _ => transpose_field::<4>(from, to, start, interleaves),
            }
            start += size;
        }
    }
}

#[inline(always)]
fn transpose_field<const SIZE: usize>(from: &[u8], to: &mut [u8], start: usize, interleaves: bool) {
    for row in 0..TILE {
        let in_rows = row * (from.len() / TILE) + start;
        let in_tile = start * TILE + row * SIZE;
        let (source, target) = if interleaves { (in_rows, in_tile) } else { (in_tile, in_rows) };
        to[target..][..SIZE].copy_from_slice(&from[source..][..SIZE]);
    }
}

/// Some bits of a code that lie together both in a row's stream and in a tile. Places count bits from a block's start.
struct Fragment {
    places: [usize; 2],
    mask: u32,
}

fn fragments(bits: usize) -> Vec<Fragment> {
    let mut fragments: Vec<Fragment> = Vec::new();
    for in_row in 0..BLOCK * bits {
        let code = in_row / bits;
        let in_stream = code / 2 * bits + in_row % bits;
        let in_tile = in_stream / 16 * 32 + code % 2 * 16 + in_stream % 16;
        let continues = [in_row % bits, in_row % 32, in_stream % 16].iter().all(|&offset| offset > 0);
        match fragments.last_mut() {
            Some(last) if continues => last.mask = last.mask << 1 | 1,
            _ => fragments.push(Fragment { places: [in_row, in_tile], mask: 1 }),
        }
    }
    fragments
}

#[inline(always)]
fn regroup_codes(tile: &mut [u8], bits: usize, interleaves: bool) {
    static BY_WIDTH: LazyLock<[Vec<Fragment>; 8]> = LazyLock::new(|| std::array::from_fn(|at| fragments(at + 1)));
    let fragments = &BY_WIDTH[bits - 1];
    for block in tile.as_chunks_mut::<VECTOR>().0.chunks_mut(bits) {
        let mut regrouped = [[0u32; TILE]; 8];
        for &Fragment { places, mask } in fragments {
            let source = places[usize::from(!interleaves)];
            let target = places[usize::from(interleaves)];
            let words: [u32; TILE] = cast(block[source / 32]);
            for (out, word) in regrouped[target / 32 % 8].iter_mut().zip(words) {
                *out |= (word >> (source % 32) & mask) << (target % 32);
            }
        }
        block.iter_mut().zip(regrouped).for_each(|(out, words)| *out = cast(words));
    }
}

impl Matrix<'_> {
    /// How [`Cpu::interleave`] should take its codes, its scales and any biases. Empty if it is read only as rows.
    pub fn pieces(&self) -> Vec<Pieces> {
        match self.values {
            Values::Quantized(weights) if weights.kind != CodeKind::E4m3 => weights.arrays().map(|it| it.1).collect(),
            _ => Vec::new(),
        }
    }

    /// Says that each of its arrays has been interleaved: for a stack, each member's apart.
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Calls `read` with a matrix that lies as rows, and the place of these `rows` in it.
    #[inline(always)]
    pub(crate) fn as_rows<V: Vector>(&self, rows: Range<usize>, read: impl FnOnce(&Matrix, Range<usize>)) {
        let copy;
        let mut plain = Matrix { is_interleaved: false, ..*self };
        let mut first = 0;
        if let (Values::Quantized(weights), true) = (self.values, self.is_interleaved) {
            first = rows.start / TILE * TILE;
            plain.rows = rows.end.next_multiple_of(TILE).min(self.rows) - first;
            copy = Rearranged::new::<V>(
                weights.slice(first * self.cols..(first + plain.rows) * self.cols),
                plain.rows,
                false,
            );
            plain.values = Values::Quantized(copy.weights());
        }
        read(&plain, rows.start - first..rows.end - first);
    }
}

impl Quantized<'_> {
    fn arrays(&self) -> impl Iterator<Item = (&[u8], Pieces)> {
        let factors = [self.scales].into_iter().chain(self.biases).map(|factors| match factors {
            Factors::Multiples { records, span } => (records, Pieces::Multiples { span }),
            _ => (factors.bytes(), Pieces::Factors { size: factors.size_of(1) }),
        });
        [(self.codes, Pieces::Codes { bits: self.bits })].into_iter().chain(factors)
    }
}

/// A copy of some rows, as tiles that zeros fill up or else back from tiles.
struct Rearranged<'a> {
    original: Quantized<'a>,
    /// With their lengths in bytes.
    arrays: Vec<(Scratch, usize)>,
}

impl<'a> Rearranged<'a> {
    #[inline(always)]
    fn new<V: Vector>(original: Quantized<'a>, rows: usize, interleaves: bool) -> Self {
        let mut arrays = Vec::new();
        for (bytes, pieces) in original.arrays() {
            let tile_bytes = TILE * bytes.len() / rows;
            let len = if interleaves { bytes.len().next_multiple_of(tile_bytes) } else { bytes.len() };
            let mut array = Scratch::new(len.div_ceil(size_of::<f32>()));
            let mut scratch = Scratch::new(tile_bytes / size_of::<f32>());
            let tile: &mut [u8] = cast_slice_mut(&mut scratch);
            for (from, to) in bytes.chunks(tile_bytes).zip(cast_slice_mut(&mut array)[..len].chunks_mut(tile_bytes)) {
                if to.len() < tile_bytes {
                    to.copy_from_slice(from);
                    continue;
                }
                tile[..from.len()].copy_from_slice(from);
                tile[from.len()..].fill(0);
                pieces.rearrange::<V>(tile, to, interleaves);
            }
            arrays.push((array, len));
        }
        Self { original, arrays }
    }

    #[inline(always)]
    fn weights(&self) -> Quantized<'_> {
        let bytes = |index: usize| &bytemuck::cast_slice(&self.arrays[index].0)[..self.arrays[index].1];
        Quantized {
            codes: bytes(0),
            scales: self.original.scales.stored_in(bytes(1)),
            biases: self.original.biases.map(|biases| biases.stored_in(bytes(2))),
            ..self.original
        }
    }
}

/// The tiles that hold some rows. Those that the matrix does not have interleaved are copied.
pub(crate) struct Tiles<'a> {
    weights: Quantized<'a>,
    groups: usize,
    row_bytes: usize,
    pub indices: Range<usize>,
    first_copied: usize,
    copied: Option<Rearranged<'a>>,
}

/// Eight rows, interleaved.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    /// The scales again, if there are none.
    pub biases: &'a [u8],
}

impl<'a> Tiles<'a> {
    #[inline(always)]
    pub fn new<V: Vector>(matrix: &Matrix, weights: Quantized<'a>, rows: Range<usize>) -> Self {
        let indices = rows.start / TILE..rows.end.div_ceil(TILE);
        let first_copied = if matrix.is_interleaved { matrix.rows / TILE } else { indices.start };
        let rest = first_copied * TILE..matrix.rows.min(indices.end * TILE);
        let mut copied = None;
        if !rest.is_empty() {
            let own = weights.slice(rest.start * matrix.cols..rest.end * matrix.cols);
            copied = Some(Rearranged::new::<V>(own, rest.len(), true));
        }
        let row_bytes = matrix.cols * weights.bits / 8;
        Self { weights, groups: matrix.groups(), row_bytes, indices, first_copied, copied }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Tile<'_> {
        let (weights, index) = match &self.copied {
            Some(copied) if index >= self.first_copied => (&copied.weights(), index - self.first_copied),
            _ => (&self.weights, index),
        };
        let [scales, biases] = [weights.scales, weights.biases.unwrap_or(weights.scales)];
        let size = |factors: Factors| factors.size_of(TILE * self.groups);
        Tile {
            codes: &weights.codes[index * TILE * self.row_bytes..][..TILE * self.row_bytes],
            scales: &scales.bytes()[index * size(scales)..][..size(scales)],
            biases: &biases.bytes()[index * size(biases)..][..size(biases)],
        }
    }

    /// What each row's scales and biases are to be multiplied by, once [`Factors::widen_tile`] has read them.
    #[inline(always)]
    pub fn units<V: Vector>(&self, index: usize) -> V {
        self.weights.scales.units::<V>(index * TILE) * V::splat(self.weights.kind.unit())
    }
}
