//! Drives a scheduler and a device as the worker does, and compares every reply with the reference.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use tailrace_scheduler::{Config, Limits, Scheduler, SequenceId};
use tailrace_types::{
    Action, EngineError, Event, Input, Logprobs, ModelInfo, Plan, Prompt, Request, Sampled, StateSpec, Tile, TileKey,
    TokenId, Usage,
};

use crate::{
    device::Device,
    model::{Reply, VOCABULARY, mix, reference},
};

/// A step that reads this token fails as it is submitted.
pub const FAILS_EARLY: TokenId = 1000;
/// A step that reads this token fails when it is waited for.
pub const FAILS_LATE: TokenId = 1001;
/// Nothing can be drawn after a prompt with this token.
pub const NOT_A_NUMBER: TokenId = 1002;

pub const ENTRY_BYTES: usize = 10;

pub fn config() -> Config {
    Config {
        prefill_chunk_size: 64,
        max_sequences: 8,
        max_kv_size: None,
        max_model_len: None,
        prefix_cache_bytes: 1 << 30,
    }
}

pub fn model() -> ModelInfo {
    ModelInfo {
        vocab_size: 1024,
        context_length: 8192,
        takes_images: true,
        state: StateSpec { bytes_per_entry: ENTRY_BYTES, recurrent_bytes: 0 },
        state_budget: 1 << 30,
        bytes_per_feature: 3,
        tokens_per_feature: 4,
    }
}

pub fn hybrid() -> ModelInfo {
    ModelInfo { state: StateSpec { bytes_per_entry: ENTRY_BYTES, recurrent_bytes: 500 }, ..model() }
}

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
    progress: usize,
}

type Output = (Vec<Option<Sampled>>, Vec<Vec<Logprobs>>);

pub struct World {
    pub scheduler: Scheduler,
    pub clients: Vec<Client>,
    pub plans: Vec<Plan>,
    pub look_ahead: bool,
    /// Fails the next step that is waited for, through no fault of any request.
    pub glitch: bool,
    device: Device,
    unfinished: VecDeque<Plan>,
    output: Option<Output>,
}

impl World {
    pub fn new(config: Config, model: ModelInfo) -> Self {
        Self {
            scheduler: Scheduler::new(Limits::new(config, model.clone())),
            clients: Vec::new(),
            plans: Vec::new(),
            look_ahead: true,
            glitch: false,
            device: Device::new(config, model),
            unfinished: VecDeque::new(),
            output: None,
        }
    }

    pub fn try_add(&mut self, request: Request) -> Result<usize, EngineError> {
        self.try_add_to(self.clients.len(), request)
    }

    pub fn try_add_to(&mut self, group: usize, request: Request) -> Result<usize, EngineError> {
        Limits::new(self.device.config, self.device.model.clone()).check(&request.prompt)?;
        let expected = reference(&request, &self.device.model, self.device.config);
        self.scheduler.add(self.clients.len() as SequenceId, group as SequenceId, request)?;
        self.clients.push(Client { expected, ..Client::default() });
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
        assert_eq!((stats.kv_cache_bytes, stats.prefix_cache_bytes), (self.device.bytes(), self.device.bytes()));
    }

    pub fn tokens_read(&self) -> usize {
        self.plans.iter().flat_map(|plan| &plan.chunks).map(|chunk| chunk.input.token_count()).sum()
    }

    pub fn count_actions(&self, kind: impl Fn(&Action) -> bool) -> usize {
        self.plans.iter().flat_map(|plan| &plan.actions).filter(|action| kind(action)).count()
    }

    /// False when there was nothing to do.
    pub fn step(&mut self) -> bool {
        let plan = self.scheduler.plan().map(|step| step.plan);
        let busy = plan.is_some() || self.output.is_some();
        if self.advance(plan).is_none() {
            self.fail();
        }
        let stats = self.scheduler.stats();
        assert!(stats.running <= self.device.config.max_sequences);
        assert!(stats.prefix_cache_bytes <= self.device.config.prefix_cache_bytes);
        assert!(stats.kv_cache_bytes <= self.device.model.state_budget);
        busy
    }

    /// Voids the unfinished steps.
    pub fn fail(&mut self) {
        self.unfinished.drain(..).for_each(|plan| self.device.ruin(&plan));
        self.output = None;
        let failed = self.scheduler.fail("injected");
        self.deliver(failed);
    }

    fn advance(&mut self, plan: Option<Plan>) -> Option<()> {
        let Some(plan) = plan else { return self.wait() };
        let forward = self.device.run(&plan);
        self.unfinished.push_back(plan.clone());
        self.plans.push(plan);
        if reads(self.unfinished.back()?, FAILS_EARLY) {
            return None;
        }
        self.wait()?;

        assert_eq!(self.scheduler.draws().count(), forward.logits.len());
        let mut sampled = Vec::new();
        for (id, (state, memory)) in self.scheduler.draws().zip(forward.logits) {
            let drawing = self.scheduler.drawing(id).filter(|drawing| !drawing.prompt.contains(&NOT_A_NUMBER));
            let token = drawing.map(|drawing| memory.draw(drawing.sampling.seed, drawing.generated.len()));
            self.device.last_sampled.insert(state, token.unwrap_or(0));
            sampled.push(token.map(|token| Sampled { token, logprobs: None }));
        }
        self.output = Some((sampled, forward.scores));
        if self.look_ahead { Some(()) } else { self.wait() }
    }

    fn wait(&mut self) -> Option<()> {
        let Some((sampled, scores)) = self.output.take() else { return Some(()) };
        if std::mem::take(&mut self.glitch) || reads(&self.unfinished[0], FAILS_LATE) {
            return None;
        }
        self.unfinished.pop_front();
        let events = self.scheduler.commit(sampled, scores);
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
                Event::PromptLogprobs(scores) => client.reply.scores.extend(scores.iter().map(|score| score.chosen)),
                Event::Token(sampled, usage) => {
                    assert_eq!(Some(&sampled.token), client.expected.tokens.get(client.reply.tokens.len()), "{id}");
                    client.reply.tokens.push(sampled.token);
                    assert_eq!(usage.completion_tokens, client.reply.tokens.len());
                }
                Event::Finished(reason, usage) => {
                    assert!(usage.cached_tokens < usage.prompt_tokens);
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
