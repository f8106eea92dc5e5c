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
/// Rows of an up projection that are read side by side.
const STREAMS: usize = 4;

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
    /// `room` has a row of every output, before gating, for each token that has an adapter.
    pub fn linear_with_lora(&self, linear: &Linear, loras: &[Lora], room: &mut [f32], out: &mut [f32]) {
        let by_token = self.deltas(linear, None, loras, room);
        self.linear(&Linear { deltas: Deltas::new(&by_token), ..*linear }, out);
    }

    /// One for each token, or for each of the `picks` of the input's rows, which the adapters' tokens then index.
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
            let stride = span.outputs.len();
            let first = outputs.start - span.outputs.start;
            vectorised!(self.isa, V => {
                for row in tile.first_row..tile.first_row + tile.tokens.len() {
                    // SAFETY: no other task has both this row and these outputs.
                    let delta = unsafe { deltas.part(row, outputs.clone()) };
                    match tile.lora.bias {
                        Some(bias) => delta.copy_from_slice(&bias[outputs.clone()]),
                        None => delta.fill(0.0),
                    }
                    let factors = &low.row(row)[span.first_rank..][..span.up.len() / stride];
                    with_slice!(Floats, span.up, up => add_rows::<V, _>(delta, factors, up, first, stride));
                }
            });
        });
    }
}

/// Adds each row of `up`, from its column `first` on, times its factor.
#[inline(always)]
fn add_rows<V: Vector, E: Element>(sums: &mut [f32], factors: &[f32], up: &[E], first: usize, stride: usize) {
    let (groups, rest) = factors.as_chunks::<STREAMS>();
    for (group, &factors) in groups.iter().enumerate() {
        add_streams::<V, E, STREAMS>(sums, factors, &up[group * STREAMS * stride + first..], stride);
    }
    for (rank, &factor) in (groups.len() * STREAMS..).zip(rest) {
        add_streams::<V, E, 1>(sums, [factor], &up[rank * stride + first..], stride);
    }
}

#[inline(always)]
fn add_streams<V: Vector, E: Element, const N: usize>(sums: &mut [f32], factors: [f32; N], up: &[E], stride: usize) {
    let lanes = V::Widest::COUNT;
    assert!(up.len() >= (N - 1) * stride + sums.len());
    let (whole, tail) = sums.split_at_mut(sums.len() / lanes * lanes);
    for (index, sums) in whole.chunks_exact_mut(lanes).enumerate() {
        let mut total = V::Widest::read(sums);
        for (stream, &factor) in factors.iter().enumerate() {
            let weights = up.as_ptr().wrapping_add(stream * stride + index * lanes);
            // The rows are too short for the hardware prefetcher, so ask for the next ones.
            prefetch(weights.wrapping_add(N * stride).cast());
            // SAFETY: the assertion covers every row.
            total = unsafe { E::load::<V::Widest>(weights) }.mul_add(V::Widest::splat(factor), total);
        }
        total.write(sums);
    }
    if tail.is_empty() {
        return;
    }
    for (stream, &factor) in factors.iter().enumerate() {
        let mut weights = [0.0; 2 * LANES];
        E::floats(up).widen::<V>(stream * stride + whole.len(), &mut weights[..tail.len()]);
        math::add_scaled(tail, factor, &weights);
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
