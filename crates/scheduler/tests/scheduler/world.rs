//! Drives a scheduler and a device as the worker does, and compares every reply with the reference.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use tailrace_scheduler::{Config, Limits, Scheduler};
use tailrace_types::{
    Action, BLOCK_SIZE, EngineError, Event, Input, KvCacheSpec, ModelInfo, Plan, PoolSize, Prompt, Request, Sampled,
    SequenceId, StepOutput, Tile, TileKey, TokenId, Unit, Usage,
};

use crate::{
    device::{Device, Forward, Row},
    fake_disk::FakeDisk,
    model::{Reply, VOCABULARY, mix, reference, sample},
};

/// A step that reads this token fails as it is submitted.
pub const FAILS_EARLY: TokenId = 1000;
/// A step that reads this token fails when it is waited for.
pub const FAILS_LATE: TokenId = 1001;
/// Nothing can be drawn after a prompt with this token.
pub const NOT_A_NUMBER: TokenId = 1002;

pub const BLOCK_BYTES: usize = 10 * BLOCK_SIZE;
const GENERATION_PROMPT: [TokenId; 3] = [300, 301, 302];

pub fn config() -> Config {
    Config { prefill_chunk_size: 64, max_kv_size: None, max_model_len: None, prefix_cache_bytes: None }
}

pub fn model() -> ModelInfo {
    ModelInfo {
        vocab_size: 1024,
        context_length: 8192,
        short_context: None,
        bidirectional_tokens: 0,
        takes_images: true,
        kv_cache: KvCacheSpec { full_block_bytes: BLOCK_BYTES, ..KvCacheSpec::default() },
        pool: PoolSize { full_blocks: 4096, sliding_blocks: 4096, recurrent_slots: 256, encoding_bytes: 1 << 20 },
        has_own_memory: false,
        max_sequences: 8,
        bytes_per_feature: 3,
        tokens_per_feature: 4,
    }
}

pub fn hybrid() -> ModelInfo {
    ModelInfo { kv_cache: KvCacheSpec { recurrent_bytes: 500, ..model().kv_cache }, ..model() }
}

pub fn windowed(window: usize) -> ModelInfo {
    ModelInfo { kv_cache: KvCacheSpec { sliding_block_bytes: BLOCK_BYTES, window, ..model().kv_cache }, ..model() }
}

pub fn with_blocks(full_blocks: usize) -> ModelInfo {
    ModelInfo { pool: PoolSize { full_blocks, ..model().pool }, ..model() }
}

/// The first message is the system prompt.
pub fn chat(messages: &[Vec<TokenId>]) -> Prompt {
    let boundaries = (1..=messages.len()).map(|count| messages[..count].concat().len()).collect();
    let tokens = [messages.concat(), GENERATION_PROMPT.to_vec()].concat();
    Prompt { tokens, boundaries, preamble: messages[0].len(), ..Prompt::default() }
}

/// Whether to spoil the guess at this place in the reply.
pub type IsWrong = fn(usize) -> bool;

pub fn text(topic: u64, length: usize) -> Vec<TokenId> {
    let word = |index| if index == 0 { topic } else { mix(mix(topic, 0), index) };
    (0..length as u64).map(|index| (word(index) % VOCABULARY) as TokenId).collect()
}

pub fn tile(colour: u8, slots: impl IntoIterator<Item = Range<usize>>) -> Tile {
    Tile { key: TileKey([colour; 32]), width: 1, height: 1, rgb: Arc::new([0; 3]), slots: slots.into_iter().collect() }
}

pub fn request(prompt: impl Into<Prompt>, max_tokens: usize) -> Request {
    Request { prompt: Arc::new(prompt.into()), max_tokens: Some(max_tokens), ..Request::default() }
}

#[derive(Debug, Default)]
pub struct Client {
    pub expected: Reply,
    pub reply: Reply,
    pub usage: Usage,
    pub failed: bool,
    pub cancelled: bool,
    pub progress: usize,
    wrong_drafts: Option<IsWrong>,
}

pub struct World {
    pub scheduler: Scheduler,
    pub clients: Vec<Client>,
    pub plans: Vec<Plan>,
    pub look_ahead: bool,
    /// Fails the next step that is waited for, through no fault of any request.
    pub glitch: bool,
    /// Whether a failure loses the whole pool.
    pub loses_cache: bool,
    /// New requests get drafts from their expected reply, some of them spoilt.
    pub wrong_drafts: Option<IsWrong>,
    pub disk: Option<FakeDisk>,
    /// How many of its requests the disk answers in a step.
    pub disk_speed: usize,
    pub device: Device,
    /// Each with the units that it wrote.
    unfinished: VecDeque<(Plan, Vec<Unit>)>,
    output: Option<StepOutput>,
}

impl World {
    pub fn new(config: Config, model: ModelInfo) -> Self {
        Self {
            scheduler: Scheduler::new(Limits::new(config, model.clone()), false),
            clients: Vec::new(),
            plans: Vec::new(),
            look_ahead: true,
            glitch: false,
            loses_cache: false,
            wrong_drafts: None,
            disk: None,
            disk_speed: usize::MAX,
            device: Device::new(config, model),
            unfinished: VecDeque::new(),
            output: None,
        }
    }

    /// Kills the process, and starts another with a disk cache: the same one, if there was one.
    pub fn restart(&mut self) {
        self.clients
            .iter_mut()
            .filter(|client| client.reply.finish.is_none())
            .for_each(|client| client.cancelled = true);
        self.device = Device::new(self.device.config, self.device.model.clone());
        self.scheduler = Scheduler::new(Limits::new(self.device.config, self.device.model.clone()), true);
        self.disk.get_or_insert_default().restart();
        self.unfinished.clear();
        self.output = None;
    }

    /// The last reply, as the next turn's history has it.
    pub fn last_reply(&self) -> Vec<TokenId> {
        [&GENERATION_PROMPT[..], &self.clients.last().unwrap().reply.tokens].concat()
    }

    pub fn try_add(&mut self, request: Request) -> Result<usize, EngineError> {
        self.try_add_to(self.clients.len(), request)
    }

    pub fn try_add_to(&mut self, group: usize, request: Request) -> Result<usize, EngineError> {
        Limits::new(self.device.config, self.device.model.clone()).check(&request.prompt)?;
        let expected = reference(&request, &self.device.model, self.device.config);
        self.scheduler.add(self.clients.len() as SequenceId, group as SequenceId, request)?;
        self.clients.push(Client { expected, wrong_drafts: self.wrong_drafts, ..Client::default() });
        Ok(self.clients.len() - 1)
    }

    pub fn add(&mut self, request: Request) -> usize {
        self.try_add(request).unwrap()
    }

    /// Runs everything to its end, and returns this request's usage.
    pub fn ask(&mut self, request: Request) -> Usage {
        let id = self.add(request);
        self.finish();
        assert!(!self.clients[id].failed);
        self.clients[id].usage
    }

    pub fn cancel(&mut self, id: usize) {
        self.clients[id].cancelled = true;
        self.scheduler.cancel(id as SequenceId);
    }

    pub fn steps(&mut self, count: usize) {
        (0..count).all(|_| self.step());
    }

    pub fn finish(&mut self) {
        assert!((0..200_000).any(|_| !self.step()), "the work never ends");
        for (id, client) in self.clients.iter().enumerate().filter(|(_, client)| !client.cancelled && !client.failed) {
            assert_eq!(client.reply, client.expected, "request {id}");
        }
        let stats = self.scheduler.stats();
        assert_eq!((stats.running, stats.waiting), (0, 0));
        assert_eq!(stats.kv_cache_bytes, stats.prefix_cache_bytes, "something is still pinned");
        assert!(!self.scheduler.is_writing_to_disk() && self.disk.as_ref().is_none_or(FakeDisk::is_settled));
    }

    pub fn tokens_computed(&self) -> usize {
        self.plans.iter().flat_map(|plan| &plan.chunks).map(|chunk| chunk.input.token_count()).sum()
    }

    pub fn count_actions(&self, kind: impl Fn(&Action) -> bool) -> usize {
        self.plans.iter().flat_map(|plan| &plan.actions).filter(|action| kind(action)).count()
    }

    /// False when there was nothing to do.
    pub fn step(&mut self) -> bool {
        let mut plan = self.scheduler.plan().map(|step| step.plan);
        if let Some(plan) = plan.as_mut().filter(|_| self.output.is_none()) {
            self.add_drafts(plan);
        }
        let busy = plan.is_some() || self.output.is_some();
        if self.advance(plan).is_none() {
            self.fail();
        }
        let disk_was_busy = self.run_disk();
        self.scheduler.check_integrity();
        let stats = self.scheduler.stats();
        assert!(stats.running <= self.device.model.max_sequences);
        assert!(stats.prefix_cache_bytes <= self.device.config.prefix_cache_bytes.unwrap_or(usize::MAX));
        assert!(stats.kv_cache_bytes <= stats.kv_cache_budget);
        busy || disk_was_busy
    }

    /// Reserves for all before it sets any, and more than it uses, as the engine does for a draft model.
    fn add_drafts(&mut self, plan: &mut Plan) {
        let mut reserved = Vec::new();
        for index in 0..plan.chunks.len() {
            let client = &self.clients[plan.chunks[index].sequence as usize];
            if let Some(is_wrong) = client.wrong_drafts.filter(|_| self.scheduler.only_decodes()) {
                let guess = |place| client.expected.tokens.get(place).unwrap_or(&0) + TokenId::from(is_wrong(place));
                let count = self.scheduler.reserve_drafts(plan, index, 6).min(4);
                reserved.push((index, (client.reply.tokens.len()..).take(count).map(guess).collect::<Vec<_>>()));
            }
        }
        for (index, mut drafts) in reserved {
            drafts.truncate(self.scheduler.spare_rows());
            self.scheduler.set_drafts(plan, index, drafts);
        }
    }

    /// Voids the unfinished steps.
    pub fn fail(&mut self) {
        self.unfinished.drain(..).for_each(|(plan, written)| self.device.ruin(&plan, &written));
        if self.loses_cache {
            self.device.lose_cache();
        }
        self.output = None;
        let failed = self.scheduler.fail("injected", self.loses_cache);
        self.deliver(failed);
    }

    fn run_disk(&mut self) -> bool {
        let Some(disk) = &mut self.disk else { return false };
        disk.requests.extend(self.scheduler.take_disk_requests());
        let due: Vec<_> = disk.requests.drain(..disk.requests.len().min(self.disk_speed)).collect();
        let was_busy = !due.is_empty();
        due.into_iter().filter_map(|request| disk.answer(request)).for_each(|reply| self.scheduler.disk_reply(reply));
        was_busy
    }

    fn advance(&mut self, plan: Option<Plan>) -> Option<()> {
        let Some(plan) = plan else { return self.wait() };
        let Forward { rows, prompt_logprobs, exported, written } = self.device.run(&plan);
        self.unfinished.push_back((plan.clone(), written));
        self.plans.push(plan);
        if reads(&self.unfinished.back()?.0, FAILS_EARLY) {
            return None;
        }
        self.wait()?;

        assert_eq!(self.scheduler.sampling_sequences().count(), rows.len());
        let mut sampled = Vec::new();
        for ((id, drafts), (slot, rows)) in self.scheduler.sampling_sequences().zip(rows) {
            let context = self.scheduler.sampling_context(id).filter(|context| !context.prompt.contains(&NOT_A_NUMBER));
            let token = |(row, (logits, _)): (usize, &Row)| {
                context.map(|context| sample(*logits, context.sampling.seed, context.generated.len() + row))
            };
            let tokens: Vec<_> = rows.iter().enumerate().map(token).collect();
            let accepted = drafts.iter().zip(&tokens).take_while(|(draft, token)| Some(**draft) == **token).count();
            slot.inspect(|slot| self.device.set_state(*slot, rows[accepted].1));
            self.device.last_sampled.insert(id, tokens[accepted].unwrap_or(0));
            sampled.extend(tokens.into_iter().map(|token| token.map(|token| Sampled { token, logprobs: None })));
        }
        self.output = Some(StepOutput { sampled, prompt_logprobs, exported });
        if self.look_ahead { Some(()) } else { self.wait() }
    }

    fn wait(&mut self) -> Option<()> {
        let Some(output) = self.output.take() else { return Some(()) };
        if std::mem::take(&mut self.glitch) || reads(&self.unfinished[0].0, FAILS_LATE) {
            return None;
        }
        self.unfinished.pop_front();
        let events = self.scheduler.commit(output);
        self.deliver(events);
        Some(())
    }

    fn deliver(&mut self, events: impl IntoIterator<Item = (SequenceId, Event)>) {
        for (id, event) in events {
            let client = &mut self.clients[id as usize];
            assert!(client.reply.finish.is_none() && !client.failed && !client.cancelled, "{event:?} after the end");
            match event {
                Event::Progress { computed, total } => {
                    assert!(client.progress < computed && computed <= total);
                    client.progress = computed;
                }
                Event::PromptLogprobs(logprobs) => {
                    client.reply.logprobs.extend(logprobs.iter().map(|each| each.chosen))
                }
                Event::Token(sampled, usage) => {
                    assert_eq!(Some(&sampled.token), client.expected.tokens.get(client.reply.tokens.len()), "{id}");
                    client.reply.tokens.push(sampled.token);
                    assert_eq!(usage.completion_tokens, client.reply.tokens.len());
                }
                Event::Finished(reason, usage) => {
                    assert!(usage.cached_tokens < usage.prompt_tokens);
                    assert!(usage.accepted_draft_tokens <= usage.completion_tokens.saturating_sub(1));
                    (client.reply.finish, client.reply.trimmed) = (Some(reason), usage.trimmed_tokens);
                    client.usage = usage;
                }
                Event::Failed(_) => client.failed = true,
            }
        }
    }
}

fn reads(plan: &Plan, token: TokenId) -> bool {
    plan.chunks.iter().any(|chunk| matches!(&chunk.input, Input::Tokens(tokens) if tokens.contains(&token)))
}
