//! Running a layer's experts when only some of them fit in memory. This is expert offload: an expert that the
//! router picks and that is not in memory is read from the checkpoint, never swapped for another.

use std::{cell::RefCell, rc::Rc};

use tailrace_ops::{Experts, HiddenStates, Ops, Routing, Waves};

use crate::weights::{ExpertOffload, FileChanged, Layout};

/// Each step multiplies an expert's heat, its recent use, by this. The coldest expert is evicted first.
const COOLING: f32 = 0.95;

pub(super) struct ExpertCache {
    layouts: Vec<Layout>,
    slots: RefCell<Slots>,
    totals: Rc<ExpertOffload>,
}

impl ExpertCache {
    /// The first `slots` experts have been read in already.
    pub fn new(layouts: Vec<Layout>, experts: usize, slots: usize, totals: Rc<ExpertOffload>) -> Self {
        let slots = Slots { holders: (0..slots).map(Some).collect(), heat: vec![0.0; experts] };
        Self { layouts, slots: RefCell::new(slots), totals }
    }

    /// Calls `add_experts` with as many waves as it takes to pass the routed experts through `arena`.
    pub fn run(
        &self,
        ops: &Ops,
        arena: &Experts,
        routing: &Routing,
        add_experts: impl FnOnce(Waves<'_>) -> HiddenStates,
    ) -> HiddenStates {
        let assignments = ops.download(vec![routing.experts.clone()]).wait().remove(0);
        let mut slots = self.slots.borrow_mut();
        let waves = slots.plan(&assignments, routing.experts.dim(0));
        let stacks = arena.gate_up.parts.iter().chain([&arena.down]).chain(arena.biases.iter().flatten());
        let targets: Vec<_> = self.layouts.iter().zip(stacks).collect();
        let expert_bytes: usize = self.layouts.iter().map(|layout| layout.member_bytes(ops.dtype())).sum();

        add_experts(&mut waves.iter().map(|wave| {
            if !wave.reads.is_empty() {
                // Mark the slots empty first, so that a failed read leaves none that seems to hold an expert.
                wave.reads.iter().for_each(|&(_, slot)| slots.holders[slot] = None);
                Layout::fill(ops, &targets, &wave.reads, None).unwrap_or_else(|error| self.fail(&error));
                wave.reads.iter().for_each(|&(expert, slot)| slots.holders[slot] = Some(expert));
            }
            self.totals.hits.update(|hits| hits + wave.hits.len() as u64);
            self.totals.misses.update(|misses| misses + wave.reads.len() as u64);
            self.totals.bytes_read.update(|bytes| bytes + (wave.reads.len() * expert_bytes) as u64);

            let mut slot_of = vec![Routing::SKIP; slots.heat.len()];
            wave.hits.iter().chain(&wave.reads).for_each(|&(expert, slot)| slot_of[expert] = slot as u32);
            let placed: Vec<u32> = assignments.iter().map(|&expert| slot_of[expert as usize]).collect();
            ops.upload(&placed, &routing.experts.shape())
        }))
    }

    /// Clients see the message, so only the log names the file.
    fn fail(&self, error: &anyhow::Error) -> ! {
        tracing::error!("{error:#}");
        if error.is::<FileChanged>() {
            self.totals.checkpoint_changed.set(true);
            tailrace_mlx::raise("the checkpoint changed on disk while its experts were offloaded; restart the server");
        }
        tailrace_mlx::raise(format!("cannot read an offloaded expert: {}", error.root_cause()))
    }
}

struct Slots {
    holders: Vec<Option<usize>>,
    /// For each expert, a fading count of the tokens that chose it.
    heat: Vec<f32>,
}

/// Experts that run together, as `(expert, slot)`.
#[derive(Debug, Default, PartialEq)]
struct Wave {
    hits: Vec<(usize, usize)>,
    reads: Vec<(usize, usize)>,
}

impl Slots {
    /// Experts that are in memory run in the first wave, so none is evicted before its turn and none is read twice.
    fn plan(&mut self, assignments: &[u32], tokens: usize) -> Vec<Wave> {
        let mut is_needed = vec![false; self.heat.len()];
        self.heat.iter_mut().for_each(|heat| *heat *= COOLING);
        for &expert in assignments {
            is_needed[expert as usize] = true;
            self.heat[expert as usize] += 1.0 / tokens as f32;
        }
        let mut holders = self.holders.clone();
        let held = holders.iter().enumerate().filter_map(|(slot, holder)| Some(((*holder)?, slot)));
        let mut wave = Wave { hits: held.filter(|&(expert, _)| is_needed[expert]).collect(), reads: Vec::new() };
        let mut missing: Vec<usize> =
            (0..self.heat.len()).filter(|&it| is_needed[it] && !holders.contains(&Some(it))).collect();
        // Hottest last, so that they are the ones left in memory.
        missing.sort_by(|&a, &b| self.heat[a].total_cmp(&self.heat[b]));

        let mut missing = missing.into_iter();
        let mut waves = Vec::new();
        loop {
            let mut free: Vec<usize> =
                (0..holders.len()).filter(|slot| !wave.hits.iter().any(|hit| hit.1 == *slot)).collect();
            let heat = |slot: usize| holders[slot].map_or(-1.0, |expert| self.heat[expert]);
            free.sort_by(|&a, &b| heat(a).total_cmp(&heat(b)));
            wave.reads = free.into_iter().zip(missing.by_ref()).map(|(slot, expert)| (expert, slot)).collect();
            wave.reads.iter().for_each(|&(expert, slot)| holders[slot] = Some(expert));
            waves.push(std::mem::take(&mut wave));
            if missing.len() == 0 {
                return waves;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_coldest_expert_that_is_not_needed_is_evicted() {
        let mut slots = Slots { holders: vec![Some(0), Some(1), Some(2)], heat: vec![0.0, 5.0, 2.0, 0.0] };
        assert_eq!(slots.plan(&[0, 3], 1), [Wave { hits: vec![(0, 0)], reads: vec![(3, 2)] }]);
    }

    #[test]
    fn a_chunk_that_needs_more_experts_than_slots_reads_each_once() {
        let mut slots = Slots { holders: vec![Some(5), Some(1), None], heat: vec![0.0; 8] };
        let waves = slots.plan(&[0, 1, 2, 3, 4, 5, 6, 7, 7, 1], 5);
        assert_eq!(waves[0].hits, [(5, 0), (1, 1)]);
        let reads: Vec<Vec<usize>> = waves.iter().map(|wave| wave.reads.iter().map(|read| read.0).collect()).collect();
        assert_eq!(reads, [vec![0], vec![2, 3, 4], vec![6, 7]]);
    }
}
