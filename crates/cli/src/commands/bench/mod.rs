//! `tailrace bench`: timings through the same engine that `serve` uses.

mod profile;

use std::{
    num::NonZeroUsize,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use clap::Args;
use serde_json::json;
use tailrace_engine::{Engine, EventStream};
use tailrace_models::Checkpoint;
use tailrace_runner::MemoryPlan;
use tailrace_types::{Drafter, Event, Request, Sampling, TokenId};

use crate::{
    hub,
    settings::{LogArgs, ModelArgs, SpeculateChoice},
    start,
};

#[derive(Args)]
pub struct Bench {
    /// Make the weights up, from the model's config.json alone
    #[arg(long)]
    random_weights: bool,
    /// Random tokens in each prompt; a list measures each length
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "512")]
    prompt_tokens: Vec<NonZeroUsize>,
    /// Tokens that each stream generates
    #[arg(long, value_name = "N", default_value = "128")]
    generate_tokens: NonZeroUsize,
    /// Streams at once; a list measures each count
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1")]
    streams: Vec<NonZeroUsize>,
    /// Runs of each case, of which the median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Sample with this temperature and a top-p of 0.9, rather than greedily
    #[arg(long, value_name = "TEMPERATURE")]
    sample: Option<f32>,
    /// Verify this many random drafts in each stream's every step, so that tokens a second are such steps a second
    #[arg(long, value_name = "N")]
    drafts: Option<NonZeroUsize>,
    /// Instead, split a step into build, encode, device and wait time, and count its nodes
    #[arg(long)]
    profile: bool,
    /// Instead, write a decode step's graph in Graphviz's format
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
    /// Print one JSON object for each case
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    logging: LogArgs,
}

/// One run of one case.
struct Timing {
    /// Until every stream has its first token.
    first_token: Duration,
    /// Tokens a second over all streams, from then until the first stream ends.
    decode_rate: f64,
    total: Duration,
}

impl Bench {
    pub fn run(mut self) -> Result<()> {
        self.logging.start();
        // Replies to random tokens repeat themselves, which lookup would make the most of.
        self.model.speculate = SpeculateChoice::Off;
        let checkpoint = match self.random_weights {
            true => Checkpoint::random(&hub::config(&self.model.model)?)?,
            false => Checkpoint::open(&hub::resolve(&self.model.model)?)?,
        };
        if self.profile || self.dot.is_some() {
            let mut runner = start::load_runner(&checkpoint, &self.model.runner_settings()?, None)?;
            return profile::run(&mut runner, &self);
        }
        let plan = MemoryPlan::new(&checkpoint, &self.model.runner_settings()?)?;
        let most_streams = self.streams.iter().copied().max().filter(|most| most.get() > plan.demand.max_sequences);
        self.model.max_sequences = most_streams.or(self.model.max_sequences);
        // Nothing may be spared by an earlier run.
        self.model.prefix_cache_size = Some(0);
        let bytes_per_token = plan.footprint.read_per_token();
        let engine = self.model.start_engine(checkpoint)?;
        let outcome =
            engine.blocking_ready().map_err(Into::into).and_then(|()| self.measure_all(&engine, bytes_per_token));
        engine.shutdown();
        outcome
    }

    fn measure_all(&self, engine: &Engine, bytes_per_token: usize) -> Result<()> {
        if !self.json {
            println!("streams  prompt  first token, ms  prefill, tok/s  decode, tok/s  in all, tok/s");
        }
        let cases = self
            .prompt_tokens
            .iter()
            .flat_map(|prompt| self.streams.iter().map(|streams| (prompt.get(), streams.get())));
        for (prompt, streams) in cases {
            let runs = (0..self.runs.get())
                .map(|run| self.measure(engine, prompt, streams, run))
                .collect::<Result<Vec<_>>>()?;
            let median = |figure: fn(&Timing) -> f64| {
                let mut figures: Vec<f64> = runs.iter().map(figure).collect();
                figures.sort_by(f64::total_cmp);
                figures[figures.len() / 2]
            };
            let first_token = median(|run| run.first_token.as_secs_f64());
            let decode = median(|run| run.decode_rate);
            let prefill = (prompt * streams) as f64 / first_token;
            let overall = (self.generate_tokens.get() * streams) as f64 / median(|run| run.total.as_secs_f64());
            if !self.json {
                println!(
                    "{streams:>7}{prompt:>8}{:>17.1}{prefill:>16.1}{decode:>15.1}{overall:>15.1}",
                    first_token * 1e3
                );
                continue;
            }
            let memory = engine.stats().memory;
            let row = json!({
                "streams": streams, "prompt_tokens": prompt, "generated_tokens": self.generate_tokens.get(),
                "first_token_ms": first_token * 1e3, "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode,
                "overall_tokens_per_s": overall, "weight_bytes": memory.weights, "weight_bytes_per_token": bytes_per_token,
                "peak_array_bytes": memory.peak,
                "expert_hit_rate": memory.offload.map(|it| it.hits as f64 / (it.hits + it.misses) as f64),
            });
            println!("{row}");
        }
        Ok(())
    }

    fn measure(&self, engine: &Engine, prompt: usize, streams: usize, run: usize) -> Result<Timing> {
        let vocab_size = engine.info().map_or(1, |info| info.vocab_size);
        let request = |stream: usize| Request {
            prompt: Arc::new(random_tokens(prompt, vocab_size, run * streams + stream).into()),
            sampling: Sampling {
                temperature: self.sample.unwrap_or(0.0),
                top_p: 0.9,
                seed: stream as u64,
                ..Sampling::default()
            },
            max_tokens: Some(self.generate_tokens.get()),
            drafter: self.drafts.map(|count| Box::new(RandomDrafts { count: count.get(), vocab_size, stream }) as _),
            ..Request::default()
        };
        let requests = (0..streams).map(request).collect();
        let start = Instant::now();
        let streams = engine.submit(requests)?;
        let arrivals = std::thread::scope(|scope| {
            let readers: Vec<_> =
                streams.into_iter().map(|stream| scope.spawn(move || token_times(stream, start))).collect();
            readers
                .into_iter()
                .map(|reader| reader.join().expect("a reader does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        let is_complete = arrivals.iter().all(|times| times.len() == self.generate_tokens.get());
        ensure!(is_complete, "a stream ran out of context or memory; ask for fewer tokens");
        let ends = || arrivals.iter().map(|times| times[times.len() - 1]);
        let first_token = arrivals.iter().map(|times| times[0]).max().unwrap_or_default();
        let total = ends().max().unwrap_or_default();
        // If one stream ended before another began, there was no time when all were decoding.
        let until = ends().min().filter(|&end| end > first_token).unwrap_or(total);
        let decoded = arrivals.iter().flatten().filter(|&&time| first_token < time && time <= until).count();
        Ok(Timing { first_token, decode_rate: decoded as f64 / (until - first_token).as_secs_f64().max(1e-9), total })
    }
}

#[derive(Debug)]
struct RandomDrafts {
    count: usize,
    vocab_size: usize,
    stream: usize,
}

impl Drafter for RandomDrafts {
    fn propose(&mut self, _: &[TokenId], generated: &[TokenId], _: usize) -> Vec<TokenId> {
        random_tokens(self.count, self.vocab_size, (generated.len() << 16) + self.stream)
    }
}

fn token_times(mut stream: EventStream, start: Instant) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    while let Some(event) = stream.blocking_recv() {
        match event {
            Event::Token(..) => times.push(start.elapsed()),
            Event::Failed(error) => bail!(error),
            _ => {}
        }
    }
    Ok(times)
}

fn random_tokens(count: usize, vocab_size: usize, seed: usize) -> Vec<TokenId> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..count).map(|_| random.usize(..vocab_size) as TokenId).collect()
}
