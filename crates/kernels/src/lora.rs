//! LoRA adapters inside a matmul.
//!
//! Two parallel regions come before the matmul. One shrinks each adapted token to its adapter's rank, and one expands
//! that to a delta for every output. Both stream an adapter's weights once for all its tokens. The matmul then adds
//! the deltas to its sums, before any activation.

use std::ops::Range;

use crate::{
    Cpu, Floats, Linear, Matrix, Rows,
    floats::{Element, with_slice},
    linear::dot_rows,
    rows::{RowsMut, pieces},
    scratch::Scratch,
    simd::{LANES, Lanes, Vector, math, prefetch, vectorised},
};

/// The most tokens and outputs in one task.
const TASK_TOKENS: usize = 16;
const TASK_OUTPUTS: usize = 1024;
/// Rows of a down projection that the dot form reads side by side.
const STREAMS: usize = 4;
/// Tokens that share one widening of an up projection.
const TILE_TOKENS: usize = 4;
/// How many bytes ahead each of its rows is prefetched.
const LEAD: usize = 192;

/// One adapter's change to a matmul: its sums become `scale * sums + up(down(input)) + bias`.
#[derive(Debug, Clone)]
pub struct Lora<'a, 't> {
    /// Those that use it, in ascending order.
    pub tokens: &'t [usize],
    pub down: Matrix<'a>,
    /// Together they cover the outputs.
    pub spans: Vec<LoraSpan<'a>>,
    pub scale: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

#[derive(Debug, Clone)]
pub struct LoraSpan<'a> {
    pub outputs: Range<usize>,
    /// The row of `down` that goes with the first of `up`.
    pub first_rank: usize,
    /// `[ranks, outputs]`, with no ranks where the adapter adds nothing.
    pub up: Floats<'a>,
}

/// What adapters do to the sums of a matmul. The default does nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct Deltas<'a> {
    by_token: &'a [Option<Delta<'a>>],
    first_output: usize,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Delta<'a> {
    scale: Option<&'a [f32]>,
    addend: &'a [f32],
}

/// Some of an adapter's tokens, and the first of their rows among all the adapted tokens.
struct Tile<'a> {
    lora: &'a Lora<'a, 'a>,
    tokens: &'a [usize],
    first_row: usize,
}

impl Cpu {
    pub fn linear_with_lora(&self, linear: &Linear, loras: &[Lora], out: &mut [f32]) {
        if loras.is_empty() {
            return self.linear(linear, out);
        }
        let tokens: usize = loras.iter().map(|lora| lora.tokens.len()).sum();
        let mut room = Scratch::new(tokens * linear.weights.iter().map(|matrix| matrix.rows).sum::<usize>());
        let by_token = self.deltas(linear, None, loras, &mut room);
        self.linear(&Linear { deltas: Deltas::new(&by_token), ..*linear }, out);
    }

    /// One for each token, or for each of the `picks` of the input's rows, which the adapters' tokens then index.
    /// `room` has a row of every output for each that has an adapter.
    pub(crate) fn deltas<'a>(
        &self,
        linear: &Linear,
        picks: Option<&[usize]>,
        loras: &[Lora<'a, '_>],
        room: &'a mut [f32],
    ) -> Vec<Option<Delta<'a>>> {
        let mut tiles = Vec::new();
        let mut count = 0;
        for lora in loras {
            assert_eq!(lora.down.cols, linear.input.width, "an adapter does not fit the input");
            for tokens in lora.tokens.chunks(TASK_TOKENS) {
                tiles.push(Tile { lora, tokens, first_row: count });
                count += tokens.len();
            }
        }
        let rank = loras.iter().map(|lora| lora.down.rows).max().unwrap_or(0);
        let outputs = linear.weights.iter().map(|matrix| matrix.rows).sum();
        let room = &mut room[..count * outputs];
        let mut low = Scratch::new(count * rank);
        self.shrink(linear, picks, &tiles, &RowsMut::new(&mut low, rank));
        self.expand(&tiles, Rows::new(&low, rank), &RowsMut::new(room, outputs));

        let mut by_token = vec![None; picks.map_or(linear.input.count, <[_]>::len)];
        let adapted = loras.iter().flat_map(|lora| lora.tokens.iter().map(|&token| (token, lora.scale)));
        for ((token, scale), addend) in adapted.zip(room.chunks(outputs)) {
            by_token[token] = Some(Delta { scale, addend });
        }
        by_token
    }

    fn shrink(&self, linear: &Linear, picks: Option<&[usize]>, tiles: &[Tile], low: &RowsMut) {
        // Each share of the ranks norms the tokens again, so there are only enough to occupy every thread.
        let shares = self.pool.threads().div_ceil(tiles.len().max(1));
        let mut tasks = Vec::new();
        for tile in tiles {
            let rank = tile.lora.down.rows;
            tasks.extend(pieces(0..rank, rank.div_ceil(shares).next_multiple_of(STREAMS)).map(|ranks| (tile, ranks)));
        }
        let width = linear.input.width;
        let padded = width.next_multiple_of(LANES);
        self.for_each(&mut tasks, 1, &|(tile, ranks)| {
            let mut scratch = Scratch::new(tile.tokens.len() * (padded + ranks.len()));
            let (inputs, sums) = scratch.split_at_mut(tile.tokens.len() * padded);
            vectorised!(self.isa, V => {
                for (input, &token) in inputs.chunks_mut(padded).zip(tile.tokens) {
                    input[..width].copy_from_slice(linear.input.row(picks.map_or(token, |picks| picks[token])));
                    input[width..].fill(0.0);
                    if let Some(norm) = &linear.norm {
                        norm.apply::<V>(&mut input[..width]);
                    }
                }
                dot_rows::<V>(&tile.lora.down, ranks.clone(), inputs, sums, ranks.len());
            });
            for (row, sums) in (tile.first_row..).zip(sums.chunks(ranks.len())) {
                // SAFETY: no other task has both this row and these ranks.
                unsafe { low.part(row, ranks.clone()) }.copy_from_slice(sums);
            }
        });
    }

    fn expand(&self, tiles: &[Tile], low: Rows, deltas: &RowsMut) {
        let mut tasks = Vec::new();
        for tile in tiles {
            let end = tile.lora.spans.iter().try_fold(0, |end, it| (it.outputs.start == end).then_some(it.outputs.end));
            assert_eq!(end, Some(deltas.width), "an adapter's spans do not cover the outputs");
            for span in &tile.lora.spans {
                tasks.extend(pieces(span.outputs.clone(), TASK_OUTPUTS).map(|outputs| (tile, span, outputs)));
            }
        }
        self.for_each(&mut tasks, 1, &|(tile, span, outputs)| {
            let bias = tile.lora.bias.map(|bias| &bias[outputs.clone()]);
            let stride = span.outputs.len();
            let ranks = span.first_rank..span.first_rank + span.up.len() / stride;
            let first = outputs.start - span.outputs.start;
            // SAFETY: no other task has both this row and these outputs, and each is taken once.
            let token = |row: usize| (&low.row(row)[ranks.clone()], unsafe { deltas.part(row, outputs.clone()) });
            vectorised!(self.isa, V => with_slice!(Floats, span.up, up => {
                let up = Up { values: up, first, stride, bias };
                for rows in pieces(tile.first_row..tile.first_row + tile.tokens.len(), TILE_TOKENS) {
                    match rows.len() {
                        TILE_TOKENS => up.expand::<V, TILE_TOKENS, 2>(std::array::from_fn(|at| token(rows.start + at))),
                        _ => for row in rows {
                            up.expand::<V, 1, 4>([token(row)]);
                        },
                    }
                }
            }));
        });
    }
}

/// An up projection, from its column `first` on.
struct Up<'a, E> {
    values: &'a [E],
    first: usize,
    stride: usize,
    bias: Option<&'a [f32]>,
}

impl<E: Element> Up<'_, E> {
    /// From each token's ranks to its deltas, `WIDTH` vectors at a time. Every tile shape gives the same bits.
    #[inline(always)]
    fn expand<V: Vector, const TOKENS: usize, const WIDTH: usize>(&self, mut tokens: [(&[f32], &mut [f32]); TOKENS]) {
        let lanes = V::Widest::COUNT;
        let ranks = tokens[0].0.len();
        let outputs = tokens[0].1.len();
        assert!(self.first + outputs <= self.stride && self.values.len() == ranks * self.stride);
        let tiled = outputs / (4 * lanes) * (4 * lanes);
        for start in (0..tiled).step_by(WIDTH * lanes) {
            let mut sums = [[V::Widest::zero(); WIDTH]; TOKENS];
            for rank in 0..ranks {
                let row = self.values.as_ptr().wrapping_add(rank * self.stride + self.first + start);
                // There are too many rows for the hardware prefetcher.
                prefetch(row.cast::<u8>().wrapping_add(LEAD));
                for vector in 0..WIDTH {
                    // SAFETY: the assertion covers every row.
                    let weights = unsafe { E::load::<V::Widest>(row.add(vector * lanes)) };
                    for (sums, (low, _)) in sums.iter_mut().zip(&tokens) {
                        sums[vector] = weights.mul_add(V::Widest::splat(low[rank]), sums[vector]);
                    }
                }
            }
            for (sums, (_, deltas)) in sums.iter().zip(&mut tokens) {
                for (vector, sum) in sums.iter().enumerate() {
                    sum.write(&mut deltas[start + vector * lanes..]);
                }
            }
        }
        for (low, deltas) in tokens {
            let tail = &mut deltas[tiled..];
            if !tail.is_empty() {
                let mut weights = [0.0; 8 * LANES];
                tail.fill(0.0);
                for (rank, &factor) in low.iter().enumerate() {
                    let start = rank * self.stride + self.first + tiled;
                    E::floats(self.values).widen::<V>(start, &mut weights[..tail.len()]);
                    math::add_scaled(tail, factor, &weights);
                }
            }
            math::add_scaled(deltas, 1.0, self.bias.unwrap_or_default());
        }
    }
}

impl<'a> Lora<'a, '_> {
    /// For one of `count` experts, of an adapter whose matrices are stacks.
    pub(crate) fn member<'t>(&self, index: usize, count: usize, tokens: &'t [usize]) -> Lora<'a, 't> {
        let span = |span: &LoraSpan<'a>| {
            let size = span.up.len() / count;
            LoraSpan { up: span.up.slice(index * size..(index + 1) * size), ..span.clone() }
        };
        let spans = self.spans.iter().map(span).collect();
        Lora { tokens, down: self.down.member(index, count), spans, scale: self.scale, bias: self.bias }
    }
}

impl<'a> Deltas<'a> {
    pub(crate) fn new(by_token: &'a [Option<Delta<'a>>]) -> Self {
        Self { by_token, first_output: 0 }
    }

    /// For a matmul of the outputs from `first` on.
    pub(crate) fn skip(self, first: usize) -> Self {
        Self { first_output: self.first_output + first, ..self }
    }

    /// Changes the sums of some outputs for some tokens, whose rows are `stride` apart.
    #[inline(always)]
    pub(crate) fn apply(&self, tokens: Range<usize>, outputs: Range<usize>, sums: &mut [f32], stride: usize) {
        let outputs = self.first_output + outputs.start..self.first_output + outputs.end;
        for (delta, sums) in self.by_token.get(tokens).unwrap_or_default().iter().zip(sums.chunks_mut(stride)) {
            let Some(Delta { scale, addend }) = delta else { continue };
            if let Some(scale) = scale {
                math::multiply(sums, &scale[outputs.clone()]);
            }
            math::add_scaled(sums, 1.0, &addend[outputs.clone()]);
            // The next block's, which this thread will most likely take.
            for offset in (0..outputs.len()).step_by(2 * LANES) {
                prefetch(addend.as_ptr().wrapping_add(outputs.end + offset).cast());
            }
        }
    }
}
