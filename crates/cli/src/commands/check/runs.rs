//! The runs that `tailrace check` compares: each loads the model, and decodes the same tokens.

use std::{
    collections::VecDeque,
    io::Cursor,
    path::PathBuf,
    sync::{Arc, mpsc},
};

use anyhow::{Result, bail, ensure};
use tailrace_engine::{Engine, EventStream};
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::Checkpoint;
use tailrace_ops::{Form, RouterTap};
use tailrace_prompt::{Chat, Detail, Image, Limit, Message, Part, Processor};
use tailrace_runner::ModelRunner;
use tailrace_types::{Constraint, Drafter, Event, Prompt, Request, Sampling, TokenId, Usage};

use crate::settings::ModelArgs;

const TEXT: &str = "A mill takes its power from falling water. The stream is held back by a weir and led along a \
    channel to the wheel, and once it has done its work it runs away down the tailrace to join the river again.";
/// Every run is made to decode the text's last few tokens, so that no near-tie can send two runs different ways.
const DECODED: usize = 8;
/// A wrong draft must be allowed, or it would not be verified at all. A bias keeps this one from being sampled.
const DECOY: TokenId = 0;
/// A `--max-kv-size` that the text is sure to pass.
pub const TRIM_CAP: usize = 24;

#[derive(Clone, Copy)]
pub enum Scenario {
    Alone,
    /// Between two other prompts.
    Batched,
    /// The second time that the prompt is asked.
    Cached,
    /// With drafts, some of which are rejected.
    Drafted,
    Image,
    /// As `Image`, and another image must give another result.
    ImageAgainstAnother,
}

/// What the engine really loaded, which may not be what was asked for.
#[derive(Clone, Copy)]
pub struct Backend {
    pub device: Device,
    pub form: Form,
    pub dtype: Dtype,
    pub has_experts: bool,
    pub takes_images: bool,
}

pub struct Run {
    pub backend: Backend,
    /// Of each decoded token.
    pub logprobs: Vec<f32>,
}

struct Reply {
    logprobs: Vec<f32>,
    usage: Usage,
}

pub struct Inputs {
    folder: PathBuf,
    processor: Processor,
    text: Prompt,
    ending: Vec<TokenId>,
}

impl Inputs {
    pub fn load(folder: PathBuf) -> Result<Self> {
        let processor = Processor::load(&folder, &tailrace_prompt::Options::default())?;
        let mut tokens = processor.encode(TEXT, true, None)?;
        ensure!(tokens.len() > TRIM_CAP + DECODED, "the tokenizer makes too few tokens of ordinary text");
        let ending = tokens.split_off(tokens.len() - DECODED);
        let text = Prompt { boundaries: vec![tokens.len() - 1], ..tokens.into() };
        Ok(Self { folder, processor, text, ending })
    }

    /// One engine at a time, since the model may fill the machine. With a tap, no step is replayed as a CUDA graph.
    pub fn run(&self, model: &ModelArgs, scenario: Scenario, tap: Option<RouterTap>) -> Result<Run> {
        let (sender, backend) = mpsc::channel();
        let loaded = move |runner: &ModelRunner| {
            let ops = runner.ops();
            if let Some(tap) = tap {
                ops.tap_routers(tap);
            }
            let has_experts = runner.plan().footprint.experts > 0;
            let takes_images = runner.loaded().tower.is_some();
            sender
                .send(Backend { device: ops.device(), form: ops.form(), dtype: ops.dtype(), has_experts, takes_images })
                .ok();
        };
        let engine = model.start_engine_with(Checkpoint::open(&self.folder)?, None, loaded)?;
        let reply = engine.blocking_ready().map_err(Into::into).and_then(|()| self.ask(&engine, scenario));
        engine.shutdown();
        Ok(Run { logprobs: reply?.logprobs, backend: backend.recv()? })
    }

    fn ask(&self, engine: &Engine, scenario: Scenario) -> Result<Reply> {
        let alone = |prompt: &Prompt| anyhow::Ok(decode(engine, vec![self.request(prompt)])?.remove(0));
        let red = || alone(&picture(&self.processor, [220, 30, 30])?);
        match scenario {
            Scenario::Alone => alone(&self.text),
            Scenario::Batched => {
                let shorter = Prompt::from(self.text.tokens[..self.text.tokens.len() / 2].to_vec());
                Ok(decode(engine, [&shorter, &self.text, &shorter].map(|prompt| self.request(prompt)).into())?
                    .remove(1))
            }
            Scenario::Cached => {
                let again = alone(&self.text).and_then(|_| alone(&self.text))?;
                ensure!(again.usage.cached_tokens > 0, "the second run did not hit the cache");
                Ok(again)
            }
            Scenario::Drafted => {
                let drafter = Some(Box::new(PartlyRight(self.ending.clone())) as _);
                let reply = decode(engine, vec![Request { drafter, ..self.request(&self.text) }])?.remove(0);
                let Usage { accepted_draft_tokens, rejected_draft_tokens, .. } = reply.usage;
                ensure!(accepted_draft_tokens > 0 && rejected_draft_tokens > 0, "no drafts were verified");
                Ok(reply)
            }
            Scenario::Image => red(),
            Scenario::ImageAgainstAnother => {
                let red = red()?;
                let blue = alone(&picture(&self.processor, [30, 30, 220])?)?;
                ensure!(red.logprobs != blue.logprobs, "two different images give the same result");
                Ok(red)
            }
        }
    }

    /// It is made to decode the text's ending.
    fn request(&self, prompt: &Prompt) -> Request {
        Request {
            prompt: Arc::new(prompt.clone()),
            max_tokens: Some(self.ending.len()),
            sampling: Sampling { logit_bias: vec![(DECOY, -1e9)], ..Sampling::default() },
            logprobs: Some(0),
            constraint: Some(Box::new(ForcedTokens(self.ending.iter().copied().collect()))),
            ..Request::default()
        }
    }
}

/// All in one batch.
fn decode(engine: &Engine, requests: Vec<Request>) -> Result<Vec<Reply>> {
    engine.submit(requests)?.into_iter().map(read).collect()
}

fn read(mut stream: EventStream) -> Result<Reply> {
    let mut logprobs = Vec::new();
    loop {
        match stream.blocking_recv() {
            Some(Event::Token(sampled, _)) => logprobs.extend(sampled.logprobs.map(|it| it.chosen)),
            Some(Event::Finished(_, usage)) if logprobs.len() == DECODED => return Ok(Reply { logprobs, usage }),
            Some(Event::Failed(error)) => bail!(error),
            Some(Event::Finished(..)) | None => bail!("the reply ended early"),
            Some(_) => {}
        }
    }
}

/// A chat about a coloured square on white.
fn picture(processor: &Processor, colour: [u8; 3]) -> Result<Prompt> {
    let inside = |at: u32| (64..192).contains(&at);
    let pixels =
        image::RgbImage::from_fn(256, 256, |x, y| image::Rgb(if inside(x) && inside(y) { colour } else { [255; 3] }));
    let mut file = Cursor::new(Vec::new());
    pixels.write_to(&mut file, image::ImageFormat::Png)?;
    let image = Part::Image(Image { bytes: file.into_inner().into(), detail: Detail::Low });
    let message = Message { content: vec![image, Part::Text("What is this?".into())], ..Message::default() };
    Ok(processor.prepare(&Chat { messages: vec![message], ..Chat::default() }, Limit::default())?.prompt)
}

/// Allows exactly these tokens, in order, and the decoy.
#[derive(Debug, Clone)]
struct ForcedTokens(VecDeque<TokenId>);

impl Constraint for ForcedTokens {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok(self.0.front().map(|&token| {
            let mut mask = vec![0; token as usize / 32 + 1];
            [token, DECOY].iter().for_each(|&token| mask[token as usize / 32] |= 1 << (token % 32));
            mask
        }))
    }

    fn accept(&mut self, _: TokenId) -> Result<(), String> {
        self.0.pop_front();
        Ok(())
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        Some(Box::new(self.clone()))
    }
}

/// Guesses two tokens of this reply rightly, and then two wrongly.
#[derive(Debug)]
struct PartlyRight(Vec<TokenId>);

impl Drafter for PartlyRight {
    fn propose(&mut self, _: &[TokenId], generated: &[TokenId], _: usize) -> Vec<TokenId> {
        self.0[generated.len()..].iter().copied().take(2).chain([DECOY; 2]).collect()
    }
}
