//! Rotary position embedding.

use super::entries::{Entries, widen};
use crate::{Cpu, scratch::Scratch, simd::vectorised};

/// Pair `i` of a head's dimensions rotates by `position[axes[i]] * frequencies[i]`.
#[derive(Debug, Clone, Copy)]
pub struct Rope<'a> {
    pub frequencies: &'a [f32],
    /// These two replace the frequencies and the scale where `position[1]` is negative.
    pub short_frequencies: Option<&'a [f32]>,
    pub short_scale: f32,
    pub axes: &'a [u32],
    /// The first dimension that rotates.
    pub first: usize,
    /// Pair `i` is dimensions `2i` and `2i + 1`, rather than `i` and `i + pairs`.
    pub interleaved: bool,
    /// Multiplies the dimensions that rotate.
    pub scale: f32,
}

/// The rotation for one position.
pub(super) struct Rotation<'a> {
    rope: &'a Rope<'a>,
    sines_then_cosines: Scratch,
}

impl Cpu {
    /// Rotates `[heads, rows, dim]` keys by `positions` on every axis, without scaling them again.
    pub fn shift_keys(&self, mut keys: Entries, [heads, dim]: [usize; 2], rope: &Rope, positions: i32) {
        self.for_each(&mut keys.split(heads), 1, &|keys| {
            let rope = Rope { short_frequencies: None, ..*rope };
            let rotation = rope.rotation([positions; 3], 1.0);
            let mut key = Scratch::new(dim);
            vectorised!(self.isa, V => {
                for row in 0..keys.matrix(dim).rows {
                    widen::<V>(&keys.matrix(dim), row..row + 1, dim, &mut key, dim);
                    rotation.apply(&mut key);
                    keys.write::<V>(row, &key);
                }
            });
        });
    }
}

impl Rope<'_> {
    pub(super) fn rotation(&self, position: [i32; 3], scale: f32) -> Rotation<'_> {
        let pairs = self.frequencies.len();
        let mut table = Scratch::new(2 * pairs);
        let short = self.short_frequencies.filter(|_| position[1] < 0);
        let (frequencies, scale) = short.map_or((self.frequencies, scale), |short| (short, self.short_scale));
        for (pair, (frequency, &axis)) in frequencies.iter().zip(self.axes).enumerate() {
            let (sine, cosine) = (position[axis as usize] as f32 * frequency).sin_cos();
            table[pair] = sine * scale;
            table[pairs + pair] = cosine * scale;
        }
        Rotation { rope: self, sines_then_cosines: table }
    }
}

impl Rotation<'_> {
    #[inline(always)]
    pub fn apply(&self, head: &mut [f32]) {
        let pairs = self.rope.frequencies.len();
        let (sines, cosines) = self.sines_then_cosines.split_at(pairs);
        let angles = sines.iter().zip(cosines);
        let rotary = &mut head[self.rope.first..][..2 * pairs];
        let rotate = |x: &mut f32, y: &mut f32, (sine, cosine): (&f32, &f32)| {
            (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
        };
        if self.rope.interleaved {
            for ([x, y], angle) in rotary.as_chunks_mut().0.iter_mut().zip(angles) {
                rotate(x, y, angle);
            }
        } else {
            let (xs, ys) = rotary.split_at_mut(pairs);
            for ((x, y), angle) in xs.iter_mut().zip(ys).zip(angles) {
                rotate(x, y, angle);
            }
        }
    }
}
