//! Steps that carry drafts give what the reference gives one token at a time, however many drafts are wrong.

use tailrace_runner::Settings;
use tailrace_types::{Input, Plan};

use crate::{
    harness::{Fixture, TOLERANCE, assert_close, each_fixture, portable, settings},
    plans::{chunk, force, load, logprobs, prefill},
};

#[derive(Debug, Clone, Copy)]
enum Drafter {
    None,
    Right,
    Wrong,
    Random,
}

const DRAFTERS: [Drafter; 4] = [Drafter::Right, Drafter::None, Drafter::Wrong, Drafter::Random];
const DRAFTS: usize = 3;

fn verifies_drafts(fixture: &Fixture, settings: &Settings, lengths: [usize; 4], steps: usize) {
    let reference = &fixture.reference;
    let mut runner = load(fixture, settings);
    let plan = prefill(&runner, fixture, &lengths);
    force(&mut runner, fixture, &plan);
    let mut starts = lengths;
    let mut seed = 7u32;
    for step in 0..steps {
        let mut chunks = Vec::new();
        for (index, drafter) in DRAFTERS.into_iter().enumerate() {
            let start = starts[index];
            let drafts = reference.tokens[start + 1..][..DRAFTS].iter().filter_map(|&right| {
                seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                match drafter {
                    Drafter::None => None,
                    Drafter::Right => Some(right),
                    Drafter::Wrong => Some(right ^ 1),
                    Drafter::Random => Some(right ^ u32::from(seed >> 30 == 0)),
                }
            });
            let input = if step % 2 == 0 { Input::Tokens(vec![reference.tokens[start]]) } else { Input::LastSampled };
            chunks.push(chunk(&runner, index, start, input, drafts.collect()));
        }
        let plan = Plan { actions: Vec::new(), chunks };
        let mut rows = logprobs(&force(&mut runner, fixture, &plan)).into_iter();
        for ((chunk, start), drafter) in plan.chunks.iter().zip(&mut starts).zip(DRAFTERS) {
            let own: Vec<f32> = rows.by_ref().take(chunk.sampled_rows()).collect();
            let accepted = chunk.drafts.iter().zip(&reference.tokens[*start + 1..]).take_while(|(a, b)| a == b).count();
            let what = format!("{drafter:?} drafts after {start} tokens");
            assert_close(&own[..=accepted], &reference.logprobs[*start..][..=accepted], TOLERANCE, &what);
            *start += 1 + accepted;
        }
        assert_eq!(rows.len(), 0);
    }
}

/// Each sequence is past every window, and its drafts cross into a new block.
#[test]
fn drafts_change_nothing_in_the_tuned_form() {
    each_fixture(|fixture| verifies_drafts(fixture, &settings(), [180, 188, 187, 183], 10));
}

/// Stock MLX is slow on a CPU, so these are shorter.
#[test]
fn drafts_change_nothing_in_the_portable_form() {
    each_fixture(|fixture| verifies_drafts(fixture, &portable(), [5, 2, 61, 9], 4));
}
