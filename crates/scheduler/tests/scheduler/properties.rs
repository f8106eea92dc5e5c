//! Under any settings, traffic and faults, each reply equals the same request run alone and cold.

use std::sync::Arc;

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use tailrace_scheduler::Config;
use tailrace_types::{KvCacheSpec, ModelInfo, PoolSize, Prompt, Request, Sampling, TokenId};

use crate::model::mix;
use crate::world::{self, BLOCK_BYTES, FAILS_EARLY, FAILS_LATE, IsWrong, NOT_A_NUMBER, World, text, tile};

#[derive(Debug, Clone)]
enum Op {
    Ask(Ask),
    Cancel(usize),
    Steps(usize),
    LookAhead(bool),
    Glitch,
    LosesCache(bool),
    /// None, right ones, wrong ones, or some of each.
    Drafts(usize),
    /// With a disk cache that answers this many requests in a step.
    Restart(usize),
    Damage(usize),
}

#[derive(Debug, Clone)]
struct Ask {
    /// An earlier chat to continue, and how many tokens to take off its end first.
    follows: Option<(usize, usize)>,
    preamble: usize,
    topic: u64,
    length: usize,
    images: Vec<u8>,
    choices: u64,
    max_tokens: Option<usize>,
    stop_tokens: TokenId,
    logprobs: bool,
    salted: bool,
    poison: Option<TokenId>,
}

prop_compose! {
    fn config()(
        prefill_chunk_size in select(&[1, 7, 64, 64, 512, 512][..]),
        max_kv_size in prop::option::weighted(0.4, select(&[1, 9, 64, 256, 300, 5000][..])),
        prefix_cache_bytes in select(&[Some(0), Some(3000), Some(9000), None, None, None][..]),
    ) -> Config {
        Config { prefill_chunk_size, max_kv_size, max_model_len: None, prefix_cache_bytes }
    }
}

prop_compose! {
    fn model()(
        (full, window, recurrent_bytes) in select(&[
            (1, 0, 0), (1, 0, 0), (1, 0, 400), (0, 0, 1500), (1, 5, 0), (1, 64, 0), (1, 130, 0), (0, 70, 0), (1, 70, 400),
        ][..]),
        context_length in select(&[400, 900][..]),
        max_sequences in prop_oneof![3 => 1..7usize, 1 => 7..=64usize],
        full_blocks in prop_oneof![3 => 3..22usize, 1 => Just(2000)],
        sliding_blocks in prop_oneof![3 => 2..16usize, 1 => Just(1000)],
        recurrent_slots in prop_oneof![3 => 1..8usize, 1 => Just(200)],
        encoding_bytes in select(&[130, 1 << 20][..]),
    ) -> ModelInfo {
        let sliding_block_bytes = window.min(1) * BLOCK_BYTES;
        ModelInfo {
            kv_cache: KvCacheSpec { full_block_bytes: full * BLOCK_BYTES, sliding_block_bytes, window, recurrent_bytes },
            pool: PoolSize { full_blocks, sliding_blocks, recurrent_slots, encoding_bytes },
            context_length,
            max_sequences,
            ..world::model()
        }
    }
}

prop_compose! {
    fn ask()(
        follows in prop::option::of((0..50usize, prop_oneof![Just(0), 0..4usize, 0..200usize])),
        preamble in select(&[0, 10, 100][..]),
        topic in 0..3u64,
        length in prop_oneof![1..20usize, 120..260usize, 1..500usize],
        images in prop_oneof![Just(Vec::new()), prop::collection::vec(0..3u8, 1..4)],
        choices in prop_oneof![20 => Just(1), 9 => Just(3), 1 => Just(70u64)],
        max_tokens in prop::option::weighted(0.9, prop_oneof![0..4usize, 0..300usize]),
        stop_tokens in select(&[0, 1, 30][..]),
        logprobs in prop::bool::weighted(0.15),
        salted in prop::bool::weighted(0.1),
        poison in prop::option::weighted(0.1, select(&[FAILS_EARLY, FAILS_LATE, NOT_A_NUMBER][..])),
    ) -> Ask {
        Ask { follows, preamble, topic, length, images, choices, max_tokens, stop_tokens, logprobs, salted, poison }
    }
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        10 => ask().prop_map(Op::Ask),
        2 => (0..50usize).prop_map(Op::Cancel),
        8 => prop_oneof![1..4usize, 1..300usize].prop_map(Op::Steps),
        2 => any::<bool>().prop_map(Op::LookAhead),
        1 => Just(Op::Glitch),
        1 => any::<bool>().prop_map(Op::LosesCache),
        3 => (0..4usize).prop_map(Op::Drafts),
        2 => select(&[1, 5, usize::MAX][..]).prop_map(Op::Restart),
        1 => (0..50usize).prop_map(Op::Damage),
    ]
}

fn build_prompt(ask: &Ask, chats: &[Prompt]) -> Prompt {
    let mut prompt = match ask.follows.filter(|_| !chats.is_empty()) {
        Some((chat, cut)) => {
            let mut prompt = chats[chat % chats.len()].clone();
            let kept = prompt.tokens.len().saturating_sub(cut);
            prompt.tokens.truncate(kept);
            prompt.tiles.retain(|tile| tile.slots.iter().all(|slot| slot.end <= kept));
            prompt.boundaries.retain(|boundary| *boundary < kept);
            prompt
        }
        // The same tokens may be the preamble of one chat and not of another.
        None => Prompt { preamble: ask.preamble, ..text(7, ask.preamble.min(50) * 2).into() },
    };
    prompt.boundaries.push(prompt.tokens.len());
    for colour in &ask.images {
        let at = prompt.tokens.len();
        prompt.tokens.extend([999; 21]);
        prompt.tiles.push(tile(*colour, [at..at + 10, at + 11..at + 21]));
    }
    prompt.tokens.extend(ask.poison);
    prompt.tokens.extend(text(ask.topic, ask.length - usize::from(!ask.images.is_empty())));
    prompt.boundaries.push(prompt.tokens.len().saturating_sub(3).max(prompt.boundaries[prompt.boundaries.len() - 1]));
    prompt
}

fn run(config: Config, model: ModelInfo, ops: &[Op]) {
    let mut world = World::new(config, model);
    // For each client, its prompt and the reply that it should get.
    let mut chats: Vec<Prompt> = Vec::new();
    for op in ops {
        match op {
            Op::Ask(ask) => {
                let prompt = Arc::new(build_prompt(ask, &chats));
                let group = chats.len();
                for seed in 0..ask.choices {
                    let request = Request {
                        prompt: Arc::clone(&prompt),
                        sampling: Sampling { seed, ..Sampling::default() },
                        // A crowd's replies are short, to keep the test quick.
                        max_tokens: if ask.choices > 3 { Some(8) } else { ask.max_tokens },
                        stop_tokens: (0..ask.stop_tokens).collect(),
                        prompt_logprobs: ask.logprobs.then_some(0),
                        cache_salt: if ask.salted { "salt" } else { "" }.into(),
                        ..Request::default()
                    };
                    if let Ok(id) = world.try_add_to(group, request) {
                        chats.push(Prompt::clone(&prompt));
                        chats[id].tokens.extend(&world.clients[id].expected.tokens);
                    }
                }
            }
            Op::Cancel(id) if !chats.is_empty() => world.cancel(id % chats.len()),
            Op::Cancel(_) => {}
            Op::Steps(count) => world.steps(*count),
            Op::LookAhead(on) => world.look_ahead = *on,
            Op::Glitch => world.glitch = true,
            Op::LosesCache(on) => world.loses_cache = *on,
            Op::Drafts(kind) => {
                let kinds: [Option<IsWrong>; 4] =
                    [None, Some(|_| false), Some(|_| true), Some(|place| mix(1, place as u64).is_multiple_of(3))];
                world.wrong_drafts = kinds[*kind];
            }
            Op::Restart(speed) => {
                world.restart();
                world.disk_speed = *speed;
            }
            Op::Damage(file) => world.disk.iter_mut().for_each(|disk| disk.damage(*file)),
        }
    }
    world.finish();

    let innocent = |chat: &Prompt| chat.tokens.iter().all(|token| *token < FAILS_EARLY);
    let wronged = world.clients.iter().zip(&chats).filter(|(client, chat)| client.failed && innocent(chat)).count();
    let glitches = ops.iter().filter(|op| matches!(op, Op::Glitch)).count();
    assert!(wronged <= glitches, "{wronged} sound requests failed");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_reply_equals_the_reference(config in config(), model in model(), ops in prop::collection::vec(op(), 1..30)) {
        run(config, model, &ops);
    }
}
