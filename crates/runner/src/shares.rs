//! Dividing one memory limit among several models.
//!
//! A KV cache is sized when its model loads, so each model has a fixed share. Its longest sequence then does not depend
//! on what else happened to be loaded.

use std::collections::BTreeSet;

use anyhow::Result;
use tailrace_models::Checkpoint;

use crate::{
    MemoryPlan, Settings,
    machine::default_limit,
    memory::{FEWEST_ENTRIES, HIGHEST_LIMIT, USUAL_SEQUENCES, process_bytes},
};

const MIB: usize = 1 << 20;
/// Models are in memory together only if each still holds a sequence of this length, unless a setting gives another.
const WANTED_TOKENS: usize = 8192;
/// Models that take no more than one part in this many, and cannot use more, keep their room beside one that could use
/// it all. They are mostly embedders, which an application calls before every chat.
const PARTS_FOR_SMALL_MODELS: usize = 4;

/// A memory limit that several models share, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct SharedLimit {
    pub limit: usize,
    /// What the process takes whatever is loaded. Every model's plan counts it, but it is there only once.
    pub common: usize,
}

/// What a model asks of a shared limit, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Need {
    /// With less it cannot run.
    pub least: usize,
    pub wanted: usize,
    /// Whether it has a use for more than that.
    pub grows: bool,
}

impl SharedLimit {
    pub fn new(settings: &Settings) -> Result<Self> {
        let limit = settings.memory_limit.map_or_else(|| default_limit(settings.device), Ok)?;
        Ok(Self { limit, common: process_bytes(settings.device) })
    }

    /// What the shares of the loaded models may add up to.
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.common)
    }

    /// Of a model that takes this much, counting what is common.
    pub fn fixed_need(&self, bytes: usize) -> Need {
        let bytes = bytes.saturating_sub(self.common);
        Need { least: bytes, wanted: bytes, grows: false }
    }

    /// From the headers alone.
    pub fn generator_need(&self, checkpoint: &Checkpoint, settings: &Settings) -> Result<Need> {
        let max_sequences = settings.max_sequences.or(Some(USUAL_SEQUENCES));
        let ops = settings.ops(checkpoint)?;
        let bytes_for = |share, tokens: usize| {
            let plan =
                MemoryPlan::with_ops(checkpoint, &Settings { max_sequences, ..self.settings(settings, share) }, &ops)?;
            let needed = plan.limit_for(1, tokens.min(plan.demand.context_length)).unwrap_or(HIGHEST_LIMIT);
            anyhow::Ok(needed.saturating_sub(self.common))
        };
        let tokens = settings.load_options().longest_sequence.unwrap_or(WANTED_TOKENS).max(FEWEST_ENTRIES);
        // With no room as many experts as can be are offloaded, and with all the room none.
        Ok(Need { least: bytes_for(0, FEWEST_ENTRIES)?, wanted: bytes_for(HIGHEST_LIMIT, tokens)?, grows: true })
    }

    /// For a model with this share.
    pub fn settings(&self, settings: &Settings, share: usize) -> Settings {
        let memory_limit = Some((self.common + share).min(HIGHEST_LIMIT));
        Settings { memory_limit, shared_limit: Some(self.limit), ..settings.clone() }
    }

    /// A share for each model. Any models that fit together with what they want also do with their shares.
    pub fn divide(&self, needs: &[Need]) -> Vec<usize> {
        let room = self.room() / MIB;
        let fixed: usize = needs.iter().filter(|need| !need.grows).map(|need| need.wanted.div_ceil(MIB)).sum();
        let beside_fixed = if fixed <= room / PARTS_FOR_SMALL_MODELS { room - fixed } else { room };
        let granted = |need: &Need| {
            let most = if need.grows && need.least <= beside_fixed * MIB { beside_fixed } else { room };
            need.wanted.div_ceil(MIB).min(most)
        };
        let granted: Vec<usize> = needs.iter().map(granted).collect();
        // Each grows by the factor that would make its fullest company fill the room, so no company outgrows it.
        let share = |(index, need): (usize, &Need)| match need.grows {
            true => granted[index] as u128 * room as u128 / fullest_company(&granted, index, room).max(1) as u128,
            false => granted[index] as u128,
        };
        needs.iter().enumerate().map(|entry| share(entry) as usize * MIB).collect()
    }
}

/// The largest sum, within `room`, of the size at `index` and any of the others.
fn fullest_company(sizes: &[usize], index: usize, room: usize) -> usize {
    let mut sums = BTreeSet::from([sizes[index]]);
    for size in sizes[..index].iter().chain(&sizes[index + 1..]) {
        sums.extend(Vec::from_iter(sums.iter().map(|sum| sum + size).take_while(|&sum| sum <= room)));
    }
    sums.pop_last().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: SharedLimit = SharedLimit { limit: 1040 * MIB, common: 40 * MIB };

    fn generator(least: usize, wanted: usize) -> Need {
        Need { least: least * MIB, wanted: wanted * MIB, grows: true }
    }

    fn divide(needs: &[Need]) -> Vec<usize> {
        LIMIT.divide(needs).into_iter().map(|bytes| bytes / MIB).collect()
    }

    #[test]
    fn spare_room_is_divided_among_the_models_that_can_be_together() {
        assert_eq!(divide(&[generator(50, 100), generator(200, 300)]), [250, 750]);
        assert_eq!(divide(&[generator(300, 400); 3]), [500; 3]);
        assert_eq!(divide(&[generator(700, 950), generator(50, 100), generator(50, 100)]), [1000, 500, 500]);
    }

    #[test]
    fn a_small_fixed_model_keeps_its_room_unless_a_generator_could_then_not_run() {
        let embedder = LIMIT.fixed_need(140 * MIB);
        assert_eq!(divide(&[generator(500, 5000), embedder]), [900, 100]);
        assert_eq!(divide(&[generator(950, 5000), embedder]), [1000, 100]);
        assert_eq!(divide(&[generator(2000, 5000), LIMIT.fixed_need(9000 * MIB)]), [1000, 1000]);
    }

    #[test]
    fn models_that_fit_together_still_do_with_their_shares() {
        let sizes = [30, 170, 333, 480, 700];
        for pick in 0..sizes.len().pow(4) {
            let wanted = [0, 1, 2, 3].map(|digit| sizes[pick / sizes.len().pow(digit) % sizes.len()]);
            let shares = divide(&wanted.map(|size| generator(1, size)));
            assert!(shares.iter().zip(wanted).all(|(&share, wanted)| share >= wanted));
            for company in 0..16 {
                let sum =
                    |sizes: &[usize]| (0..4).filter(|it| company >> it & 1 == 1).map(|it| sizes[it]).sum::<usize>();
                assert_eq!(sum(&wanted) <= 1000, sum(&shares) <= 1000, "{wanted:?} get {shares:?}");
            }
        }
    }
}
