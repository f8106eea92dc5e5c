//! Steps that carry drafts give what the reference gives one token at a time, however many drafts are wrong.

use tailrace_mlx::device::Device;
use tailrace_runner::Settings;
use tailrace_types::{Drafter, Input, Plan, Request, TokenId};

use crate::{
    harness::{Fixture, Reply, Running, TOLERANCE, assert_close, each_fixture, penalized, portable, request, settings},
    plans::{chunk, force, load, logprobs, prefill},
};

#[derive(Debug, Clone, Copy)]
enum Guesses {
    None,
    Right,
    Wrong,
    Random,
    /// All the rest of the reply, rightly.
    Whole,
}

const GUESSES: [Guesses; 4] = [Guesses::Right, Guesses::None, Guesses::Wrong, Guesses::Random];
const DRAFTS: usize = 3;

impl Guesses {
    /// At the tokens of `right` from `first` on.
    fn drafts(self, right: &[TokenId], first: usize) -> Vec<TokenId> {
        let guess = |(place, &token): (usize, &TokenId)| match self {
            Self::None => None,
            Self::Right | Self::Whole => Some(token),
            Self::Wrong => Some(token ^ 1),
            Self::Random => Some(token ^ u32::from(((7 * first + place) as u32).wrapping_mul(0x9E37_79B1) >> 30 == 0)),
        };
        let count = if matches!(self, Self::Whole) { right.len() } else { DRAFTS };
        right.iter().enumerate().skip(first).take(count).filter_map(guess).collect()
    }
}

#[derive(Debug)]
struct KnownReply {
    guesses: Guesses,
    reply: Vec<TokenId>,
}

impl Drafter for KnownReply {
    fn propose(&mut self, _: &[TokenId], generated: &[TokenId], _: usize) -> Vec<TokenId> {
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

const REPLY: usize = 16;

/// The reply crosses into a new block.
fn greedy(fixture: &Fixture) -> Request {
    request(fixture.tokens(58), REPLY)
}

fn sampled(fixture: &Fixture) -> Request {
    Request { sampling: penalized(), ..greedy(fixture) }
}

fn with_drafts(request: Request, guesses: Guesses, plain: &Reply) -> Request {
    Request { drafter: Some(Box::new(KnownReply { guesses, reply: plain.tokens() })), ..request }
}

#[test]
fn drafts_change_no_reply_of_the_engine() {
    each_fixture(|fixture| {
        let engine = Running::new(&fixture.folder, settings());
        for ask in [greedy, sampled] {
            let plain = engine.ask(ask(fixture));
            let replies = engine.ask_all(GUESSES.map(|guesses| with_drafts(ask(fixture), guesses, &plain)).into());
            let replies: Vec<_> = replies.into_iter().map(Result::unwrap).collect();
            for (reply, guesses) in replies.iter().zip(GUESSES) {
                assert_eq!(reply.tokens(), plain.tokens(), "{guesses:?} drafts");
                reply.assert_like(&plain, &format!("{guesses:?} drafts"));
            }
            let [right, none, wrong, random] = [0, 1, 2, 3]
                .map(|index| (replies[index].usage.accepted_draft_tokens, replies[index].usage.rejected_draft_tokens));
            assert!(right.0 >= REPLY / 2 && right.1 == 0 && none == (0, 0), "{right:?} and {none:?}");
            assert!(wrong.0 == 0 && wrong.1 > 0 && random.0 > 0 && random.1 > 0, "{wrong:?} and {random:?}");
        }
    });
}

/// In the checkpoint's own precision, quantised or not, where a change of rounding would soon tip a tie.
#[test]
fn drafts_change_no_bit_of_a_lone_streams_logprobs() {
    each_fixture(|fixture| {
        let device = if Device::best() == Device::Cuda { Device::Cuda } else { Device::Cpu };
        let engine = Running::new(&fixture.folder, Settings { device, dtype: None, ..settings() });
        let plain = engine.ask(sampled(fixture));
        for guesses in [Guesses::Random, Guesses::Whole] {
            let reply = engine.ask(with_drafts(sampled(fixture), guesses, &plain));
            assert!(reply.usage.accepted_draft_tokens > 0);
            assert!(reply.sampled == plain.sampled, "{guesses:?} drafts changed a logprob");
        }
    });
}
