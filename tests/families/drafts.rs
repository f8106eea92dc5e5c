//! Steps that carry drafts give what the reference gives one token at a time, however many drafts are wrong.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tailrace_runner::Settings;
use tailrace_types::{Drafter, Input, Plan, Request, TokenId};

use crate::{
    harness::{Fixture, Running, TOLERANCE, assert_close, each_fixture, portable, request, settings},
    plans::{chunk, force, load, logprobs, prefill},
};

#[derive(Debug, Clone, Copy)]
enum Guesses {
    None,
    Right,
    Wrong,
    Random,
}

const GUESSES: [Guesses; 4] = [Guesses::Right, Guesses::None, Guesses::Wrong, Guesses::Random];
const DRAFTS: usize = 3;

impl Guesses {
    /// At the tokens of `right` from `first` on.
    fn drafts(self, right: &[TokenId], first: usize) -> Vec<TokenId> {
        let guess = |(place, &token): (usize, &TokenId)| match self {
            Self::None => None,
            Self::Right => Some(token),
            Self::Wrong => Some(token ^ 1),
            Self::Random => Some(token ^ u32::from(((7 * first + place) as u32).wrapping_mul(0x9E37_79B1) >> 30 == 0)),
        };
        right.iter().enumerate().skip(first).take(DRAFTS).filter_map(guess).collect()
    }
}

#[derive(Debug)]
struct KnownReply {
    guesses: Guesses,
    reply: Vec<TokenId>,
    calls: Arc<AtomicUsize>,
}

impl Drafter for KnownReply {
    fn propose(&mut self, _: &[TokenId], generated: &[TokenId], _: usize) -> Vec<TokenId> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.guesses.drafts(&self.reply, generated.len())
    }
}

fn verifies_drafts(fixture: &Fixture, settings: &Settings, lengths: [usize; 4], steps: usize) {
    let reference = &fixture.reference;
    let mut runner = load(fixture, settings);
    let plan = prefill(&runner, fixture, &lengths);
    force(&mut runner, fixture, &plan);
    let mut starts = lengths;
    for step in 0..steps {
        let mut chunks = Vec::new();
        for (index, guesses) in GUESSES.into_iter().enumerate() {
            let start = starts[index];
            let input = if step % 2 == 0 { Input::Tokens(vec![reference.tokens[start]]) } else { Input::LastSampled };
            chunks.push(chunk(&runner, index, start, input, guesses.drafts(&reference.tokens, start + 1)));
        }
        let plan = Plan { actions: Vec::new(), chunks };
        let mut rows = logprobs(&force(&mut runner, fixture, &plan)).into_iter();
        for ((chunk, start), guesses) in plan.chunks.iter().zip(&mut starts).zip(GUESSES) {
            let own: Vec<f32> = rows.by_ref().take(chunk.sampled_rows()).collect();
            let accepted = chunk.drafts.iter().zip(&reference.tokens[*start + 1..]).take_while(|(a, b)| a == b).count();
            let what = format!("{guesses:?} drafts after {start} tokens");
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

#[test]
fn drafts_change_no_reply_of_the_engine() {
    const REPLY: usize = 16;
    each_fixture(|fixture| {
        let engine = Running::new(&fixture.folder, settings());
        // The reply crosses into a new block.
        let plain = engine.ask(request(fixture.tokens(186), REPLY));
        let calls = GUESSES.map(|_| Arc::<AtomicUsize>::default());
        let drafted = GUESSES.into_iter().zip(&calls).map(|(guesses, calls)| {
            let drafter = KnownReply { guesses, reply: plain.tokens(), calls: calls.clone() };
            Request { drafter: Some(Box::new(drafter)), ..request(fixture.tokens(186), REPLY) }
        });
        for (reply, guesses) in engine.ask_all(drafted.collect()).into_iter().zip(GUESSES) {
            reply.unwrap().assert_like(&plain, &format!("{guesses:?} drafts"));
        }
        let [right, _, wrong, _] = calls.map(|calls| calls.load(Ordering::Relaxed));
        assert!(right > 0 && 2 * right < wrong, "right drafts took {right} steps, and wrong ones {wrong}");
    });
}
