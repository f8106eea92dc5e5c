//! Sampling tokens from logits, and their logprobs.

use crate::{
    Cpu, Rows,
    route::best_first,
    scratch::Scratch,
    simd::{LANES, Vector, math, vectorised},
};

/// No noise is larger, so a token that trails the leader by more cannot win.
const LARGEST_NOISE: f32 = 17.0;

/// How to sample from one row of logits: adjust, mask, then top-k, top-p and min-p at the temperature.
#[derive(Debug, Clone)]
pub struct SamplingParams<'a> {
    pub adjustments: &'a [LogitAdjustment],
    /// One bit per token, lowest first. Tokens past its end are not allowed.
    pub allowed: Option<&'a [u32]>,
    /// Zero takes the first of the largest.
    pub temperature: f32,
    /// Zero is off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub key: u32,
}

/// Divides a token's logit by `repetition` if it is positive, multiplies it otherwise, then adds `add`.
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct LogitAdjustment {
    pub token: u32,
    pub repetition: f32,
    pub add: f32,
}

impl Cpu {
    /// For each row, the kept token with the largest `logit / temperature + noise(key, token)`, where the noise is
    /// Gumbel's from at most 24 random bits. A row has none if no token is allowed, or if it holds NaN or infinity.
    pub fn sample(&self, logits: Rows, row_params: &[SamplingParams], noise: fn(u32, u32) -> f32) -> Vec<Option<u32>> {
        let mut sampled: Vec<_> = (0..row_params.len()).map(|row| (row, None)).collect();
        self.for_each(&mut sampled, 1, &|(row, token)| {
            *token = vectorised!(self.isa, V => row_params[*row].sample::<V>(logits.row(*row), noise));
        });
        sampled.into_iter().map(|(_, token)| token).collect()
    }

    /// Writes for each row its target's log-probability (NaN if there is no such token), then the `top` largest
    /// log-probabilities in descending order, then their tokens.
    pub fn logprobs(&self, logits: Rows, targets: &[u32], top: usize, out: &mut [f32]) {
        self.for_each(&mut out.chunks_mut(1 + 2 * top).enumerate().collect::<Vec<_>>(), 1, &|(row, out)| {
            let mut weights = Scratch::new(logits.width);
            let logits = logits.row(*row);
            weights.copy_from_slice(logits);
            let (peak, log_total) = vectorised!(self.isa, V => {
                let peak = math::largest::<V>(logits);
                (peak, math::exp_below::<V>(&mut weights, peak).ln())
            });
            out[0] = logits.get(targets[*row] as usize).map_or(f32::NAN, |logit| logit - peak - log_total);
            if top > 0 {
                for (rank, &token) in best_first(logits, top)[..top].iter().enumerate() {
                    out[1 + rank] = logits[token] - peak - log_total;
                    out[1 + top + rank] = token as f32;
                }
            }
        });
    }
}

impl SamplingParams<'_> {
    #[inline(always)]
    fn sample<V: Vector>(&self, raw: &[f32], noise: fn(u32, u32) -> f32) -> Option<u32> {
        if !raw.iter().fold(true, |sound, &logit| sound & (logit < f32::INFINITY)) {
            return None;
        }
        let mut logits = Scratch::new(raw.len());
        logits.copy_from_slice(raw);
        self.adjust(&mut logits);
        let peak = math::largest::<V>(&logits);
        if peak == f32::NEG_INFINITY {
            return None;
        }
        let best = logits.iter().position(|&logit| logit == peak)? as u32;
        if self.temperature == 0.0 || peak == f32::INFINITY {
            return Some(best);
        }
        // Relative to the best, so that no temperature overflows.
        logits.iter_mut().for_each(|logit| *logit = (*logit - peak) / self.temperature);
        let top_k_floor = self.top_k_floor(&logits);
        let budget = (self.top_p < 1.0).then(
            #[inline(always)]
            || self.top_p * mass_from::<V>(&logits, top_k_floor),
        );
        let mut floor = top_k_floor.max(self.min_p.ln()).min(0.0);
        // Finding top-p's cutoff would take a sort. Instead, if the winner is outside it, drop every token as unlikely
        // and retry.
        loop {
            let mut leader = (best, noise(self.key, best));
            for (token, &logit) in (0..).zip(logits.iter()) {
                if logit >= floor && logit + LARGEST_NOISE > leader.1 {
                    let score = logit + noise(self.key, token);
                    leader = if score > leader.1 { (token, score) } else { leader };
                }
            }
            let logit = logits[leader.0 as usize];
            floor = logit.next_up();
            match budget {
                Some(budget) if logit < 0.0 && mass_from::<V>(&logits, floor) >= budget => {}
                _ => return Some(leader.0),
            }
        }
    }

    fn adjust(&self, logits: &mut [f32]) {
        for &LogitAdjustment { token, repetition, add } in self.adjustments {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition } + add;
        }
        let Some(allowed) = self.allowed else { return };
        for (index, logits) in logits.chunks_mut(32).enumerate() {
            let word = allowed.get(index).copied().unwrap_or(0);
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }

    /// The smallest logit that top-k keeps.
    fn top_k_floor(&self, logits: &[f32]) -> f32 {
        if self.top_k == 0 || self.top_k >= logits.len() {
            return f32::NEG_INFINITY;
        }
        let mut copy = Scratch::new(logits.len());
        copy.copy_from_slice(logits);
        *copy.select_nth_unstable_by(self.top_k - 1, |a, b| b.total_cmp(a)).1
    }
}

/// The sum of `e^logit` over the logits that reach `floor`.
#[inline(always)]
fn mass_from<V: Vector>(logits: &[f32], floor: f32) -> f32 {
    let mut total = V::zero();
    for chunk in logits.chunks(LANES) {
        let logits = V::read_some(chunk, f32::NEG_INFINITY);
        total = total + logits.if_below(V::splat(floor), V::zero(), math::exp_negative(logits));
    }
    total.sum()
}
