//! What drafts cost, measured against plain steps of the same sequences, and how many are worth it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use crate::shared::RequestId;

/// A cost is the median of this many timings, and unknown with fewer than the least: the first is often slow.
const TIMINGS: usize = 5;
const LEAST_TIMINGS: usize = 2;
/// Contexts grow and machines get busy, so a plain step is timed this often.
const PLAIN_EVERY: u64 = 64;
/// An unused cost is forgotten, and so tried again, after this many steps for each step that it costs.
const STEPS_REMEMBERED: f32 = 256.0;
const LONGEST_MEMORY: f32 = 4096.0;
/// Smaller gains are lost in the noise of the timings.
const LEAST_SPEEDUP: f32 = 1.04;
/// What a pass of the draft model is taken to cost until it has been timed.
const HOPED_PASS: f32 = 0.05;
/// The same for a draft: this share of a sequence's row, where reading the weights counts as so many more rows.
const HOPED_DRAFT: f32 = 0.25;
const WEIGHTS_AS_ROWS: usize = 7;

/// A step in which every sequence decoded.
pub(super) struct Timed {
    pub sequences: Vec<RequestId>,
    pub drafts: usize,
    /// Spent in the draft model, which is timed apart.
    pub drafting: Duration,
}

/// Times are in plain steps, unless they say otherwise.
#[derive(Default)]
pub(super) struct Costs {
    steps: u64,
    /// The latest batch, and its plain steps in seconds.
    batch: Vec<RequestId>,
    plain: Timings,
    /// By the buckets of sequences and of drafts.
    verifying: BTreeMap<(usize, usize), Timings>,
    /// By the bucket of sequences.
    passes: BTreeMap<usize, Timings>,
    last_verified: Option<(usize, usize)>,
}

#[derive(Default)]
struct Timings {
    values: VecDeque<f32>,
    last_step: u64,
}

/// How many drafts each sequence should have, and the tokens a second that would give, as a multiple of plain steps'.
pub(super) struct Choice {
    pub lengths: Vec<usize>,
    pub speedup: f32,
}

impl Costs {
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether there is a recent plain step of these sequences to compare with.
    pub fn has_baseline(&self, batch: &[RequestId]) -> bool {
        self.batch == batch && self.plain.median().is_some() && self.steps - self.plain.last_step < PLAIN_EVERY
    }

    /// How many plain steps take as long.
    pub fn in_steps(&self, time: Duration) -> Option<f32> {
        Some(time.as_secs_f32() / self.plain.median()?)
    }

    /// `time` runs from the end of the step before, so it includes whatever the host could not hide behind that one.
    pub fn record_step(&mut self, step: Timed, time: Duration, looks_ahead: bool) {
        self.steps += 1;
        let seconds = time.saturating_sub(step.drafting).as_secs_f32();
        let key = (bucket(step.sequences.len()), bucket(step.drafts));
        if self.batch != step.sequences {
            self.batch = step.sequences;
            self.plain = Timings::default();
        }
        let before = std::mem::replace(&mut self.last_verified, (step.drafts > 0).then_some(key));
        let before = before.filter(|_| looks_ahead).and_then(|key| self.verifying.get_mut(&key)?.values.back_mut());
        match (step.drafts, self.plain.median(), before) {
            // It could not be planned ahead, which is the fault of the drafts before it.
            (0, Some(plain), Some(before)) => *before += (seconds / plain - 1.0).max(0.0),
            (0, ..) => self.plain.push(seconds.max(f32::MIN_POSITIVE), self.steps),
            (_, Some(plain), _) => self.verifying.entry(key).or_default().push(seconds / plain, self.steps),
            (_, None, _) => {}
        }
        let now = self.steps;
        self.verifying.retain(|_, timings| timings.is_fresh(now));
        self.passes.retain(|_, timings| timings.is_fresh(now));
    }

    pub fn record_pass(&mut self, time: Duration) {
        if let Some(cost) = self.in_steps(time) {
            self.passes.entry(bucket(self.batch.len())).or_default().push(cost, self.steps);
        }
    }

    /// Of the draft model, for one more guess at each sequence.
    pub fn pass(&self, sequences: usize) -> f32 {
        self.passes.get(&bucket(sequences)).and_then(Timings::median).unwrap_or(HOPED_PASS)
    }

    /// The best way to spend up to `rows`, given the descending chances of each sequence's drafts.
    pub fn choose(&self, chances: &[Vec<f32>], rows: usize, passes: usize) -> Choice {
        let sequences = chances.len();
        let drafting = passes as f32 * self.pass(sequences);
        let owned = chances.iter().enumerate().flat_map(|(owner, own)| own.iter().map(move |&chance| (owner, chance)));
        let mut likeliest: Vec<_> = owned.collect();
        likeliest.sort_by(|a, b| b.1.total_cmp(&a.1));
        likeliest.truncate(rows);

        let known = self.known(sequences);
        let mut best = (0, 1.0 / (1.0 + drafting));
        let mut tokens = 1.0;
        for (drafts, (_, chance)) in (1..).zip(&likeliest) {
            tokens += chance / sequences as f32;
            let speedup = tokens / (LEAST_SPEEDUP * estimate(&known, sequences, drafts) + drafting);
            if speedup > best.1 {
                best = (drafts, speedup);
            }
        }
        let mut lengths = vec![0; sequences];
        likeliest[..best.0].iter().for_each(|&(owner, _)| lengths[owner] += 1);
        Choice { lengths, speedup: best.1 }
    }

    /// Ascending numbers of drafts with their costs, from none on.
    fn known(&self, sequences: usize) -> Vec<(usize, f32)> {
        let own = self.verifying.range((bucket(sequences), 0)..=(bucket(sequences), usize::MAX));
        let measured = own.filter_map(|(&(_, drafts), timings)| Some((drafts, timings.median()?.max(1.0))));
        std::iter::once((0, 1.0)).chain(measured).collect()
    }
}

/// It errs low, so that untried lengths get tried. Between known costs it sags, as a step does that is bound first by
/// memory and then by arithmetic; beyond them it hardly rises.
fn estimate(known: &[(usize, f32)], sequences: usize, drafts: usize) -> f32 {
    let above = known.partition_point(|&(fewer, _)| fewer <= bucket(drafts));
    let (fewer, cost) = known[above - 1];
    let added = (bucket(drafts) - fewer) as f32;
    match known.get(above) {
        Some(&(more, higher)) => cost + (higher - cost) * (added / (more - fewer) as f32).powi(2),
        None => cost + added * HOPED_DRAFT / (sequences + WEIGHTS_AS_ROWS) as f32,
    }
}

/// Keeps the four leading bits, so counts up to 16 stand for themselves.
fn bucket(count: usize) -> usize {
    let dropped = count.max(8).ilog2() - 3;
    count >> dropped << dropped
}

impl Timings {
    fn push(&mut self, value: f32, step: u64) {
        if self.values.len() == TIMINGS {
            self.values.pop_front();
        }
        self.values.push_back(value);
        self.last_step = step;
    }

    /// The lower of two in the middle, since noise only ever adds time.
    fn median(&self) -> Option<f32> {
        let mut sorted = Vec::from(self.values.clone());
        sorted.sort_by(f32::total_cmp);
        (sorted.len() >= LEAST_TIMINGS).then(|| sorted[(sorted.len() - 1) / 2])
    }

    fn is_fresh(&self, now: u64) -> bool {
        let cost = self.values.back().map_or(1.0, |cost| cost.max(1.0));
        ((now - self.last_step) as f32) < LONGEST_MEMORY.min(STEPS_REMEMBERED * cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps on a device whose step with this many drafts takes `cost`, where each guess is right with chance `rate`.
    /// Returns the speed against plain steps, and the commonest number of drafts.
    fn simulate(costs: &mut Costs, sequences: usize, rate: f32, cost: impl Fn(usize) -> f32) -> (f32, usize) {
        let batch: Vec<RequestId> = (0..sequences as RequestId).collect();
        let chances: Vec<f32> = (1..16).map(|place| rate.powi(place)).collect();
        let mut counts = [0; 32];
        let mut tokens = 0.0;
        let mut time = 0.0;
        for _ in 0..1500 {
            let rows = if costs.has_baseline(&batch) { 32 - sequences } else { 0 };
            let lengths = costs.choose(&vec![chances.clone(); sequences], rows, 0).lengths;
            let drafts = lengths.iter().sum();
            counts[drafts] += 1;
            tokens += lengths.iter().map(|&length| 1.0 + chances[..length].iter().sum::<f32>()).sum::<f32>();
            time += cost(drafts);
            let step = Timed { sequences: batch.clone(), drafts, drafting: Duration::ZERO };
            costs.record_step(step, Duration::from_secs_f32(cost(drafts) / 100.0), false);
        }
        (tokens / time / sequences as f32, (0..32).max_by_key(|&drafts| counts[drafts]).unwrap())
    }

    #[test]
    fn it_finds_the_length_at_which_arithmetic_takes_over_from_memory() {
        let cost = |drafts| (1.0 + 0.02 * drafts as f32).max(0.15 * (drafts + 1) as f32);
        let (speed, drafts) = simulate(&mut Costs::default(), 1, 0.95, cost);
        assert!((6..=9).contains(&drafts) && speed > 5.1, "{speed} with {drafts}");
    }

    #[test]
    fn where_any_draft_loses_the_graph_only_sure_ones_are_verified() {
        let cost = |drafts| if drafts == 0 { 1.0 } else { 3.0 };
        let (doubtful, drafts) = simulate(&mut Costs::default(), 1, 0.6, cost);
        assert!(drafts == 0 && doubtful > 0.98, "{doubtful} with {drafts}");
        let (sure, drafts) = simulate(&mut Costs::default(), 1, 0.95, cost);
        assert!(drafts == 15 && sure > 3.5, "{sure} with {drafts}");
    }

    #[test]
    fn it_backs_off_in_a_batch_that_is_bound_by_arithmetic() {
        let (speed, drafts) = simulate(&mut Costs::default(), 12, 0.7, |drafts| 1.0 + drafts as f32 / 12.0);
        assert!(drafts == 0 && speed > 0.98, "{speed} with {drafts}");
    }

    #[test]
    fn it_drafts_again_once_that_has_become_cheap() {
        let mut costs = Costs::default();
        assert_eq!(simulate(&mut costs, 1, 0.5, |drafts| 1.0 + drafts as f32).1, 0);
        let [_, (speed, _)] = [(); 2].map(|()| simulate(&mut costs, 1, 0.5, |drafts| 1.0 + 0.02 * drafts as f32));
        assert!(speed > 1.7, "{speed}");
    }

    #[test]
    fn drafts_pay_for_the_look_ahead_that_the_next_step_lost() {
        let mut costs = Costs::default();
        for (drafts, millis) in [(0, 10), (0, 10), (1, 12), (0, 15), (1, 12), (0, 15)] {
            let step = Timed { sequences: vec![0], drafts, drafting: Duration::ZERO };
            costs.record_step(step, Duration::from_millis(millis), true);
        }
        assert!((costs.known(1)[1].1 - 1.7).abs() < 1e-3);
    }
}
