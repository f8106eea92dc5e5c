//! Runs a chat or a prompt, and sends the reply whole or as lines of JSON.

use std::{
    convert::Infallible,
    time::{Duration, Instant, SystemTime},
};

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};
use tailrace_prompt::{Delta, Format};

use super::{context::Context, error_body, options::Shared, reply_name};
use crate::{
    ApiError, Finish, Generation, Generator, Input, Update,
    api::{
        format::unenforced_header,
        history::arguments_object,
        ids::new_id,
        logprobs::{ChatLogprobs, Spelled, TokenLogprob},
        respond::{UNBUFFERED, whole_reply},
    },
    app::App,
};

pub(super) enum Route {
    Chat,
    /// A raw prompt has no context.
    Generate(Option<Context>),
}

/// A whole reply, or one line of a stream.
#[derive(Serialize, JsonSchema)]
pub(in crate::api) struct OllamaReply {
    model: String,
    created_at: String,
    #[serde(flatten)]
    text: ReplyText,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<Spelled<TokenLogprob>>,
    done: bool,
    /// `stop`, `length`, `load` or `unload`.
    #[serde(skip_serializing_if = "Option::is_none")]
    done_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<u32>>,
    #[serde(flatten)]
    metrics: Option<Metrics>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum ReplyText {
    Chat {
        message: ReplyMessage,
    },
    Generate {
        response: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        thinking: String,
    },
}

#[derive(Default, Serialize, JsonSchema)]
struct ReplyMessage {
    role: &'static str,
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<OllamaCall>,
}

#[derive(Serialize, JsonSchema)]
struct OllamaCall {
    id: String,
    function: OllamaFunction,
}

#[derive(Serialize, JsonSchema)]
struct OllamaFunction {
    index: usize,
    name: String,
    arguments: Map<String, Value>,
}

/// Durations are in nanoseconds.
#[derive(Serialize, JsonSchema)]
struct Metrics {
    total_duration: u64,
    load_duration: u64,
    /// With the cached tokens.
    prompt_eval_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
}

/// Never zero, because clients divide by it.
pub(super) fn nanoseconds(duration: Duration) -> u64 {
    (duration.as_nanos() as u64).max(1)
}

/// With no input, the model is only loaded or unloaded.
pub(super) async fn respond(
    app: &App,
    route: Route,
    input: Option<Input>,
    shared: Shared,
) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let asked = shared.model.as_deref();
    if input.is_none() && shared.unloads {
        app.unload(asked);
        return Ok(without_generation(&route, asked.unwrap_or_default().into(), "unload"));
    }
    let generator = app.generator(asked).await?;
    let model = reply_name(asked, generator.name());
    let Some(input) = input else { return Ok(without_generation(&route, model, "load")) };
    let loaded = Instant::now();
    let prompt_field = if matches!(route, Route::Chat) { "messages" } else { "prompt" };
    let grammar_field = if shared.options.rules.format == Format::Text { "tools" } else { "format" };
    let started = generator.start(input, shared.options).await;
    let mut generation = started.map_err(|error| error.blaming(prompt_field, grammar_field))?;
    if shared.unloads {
        app.unload(Some(generator.name()));
    }

    let unenforced = unenforced_header(generation.unenforced());
    let mut writer = ReplyWriter { route, model, generator, open_call: None, finish: None, arrived, loaded };
    if !shared.stream {
        let update = generation.collect().await?.remove(0);
        let reply = writer.write(update);
        return Ok((unenforced, whole_reply(writer.close(reply, &generation), generation)?).into_response());
    }
    let interval = app.config.progress_interval;
    let lines = stream::unfold(Some((generation, writer)), move |state| async move {
        let (mut generation, mut writer) = state?;
        let (mut line, more) = next_line(&mut generation, &mut writer, interval).await;
        line.push('\n');
        Some((Ok::<_, Infallible>(line), more.then_some((generation, writer))))
    });
    let headers = [("content-type", "application/x-ndjson"), UNBUFFERED];
    Ok((unenforced, headers, Body::from_stream(lines)).into_response())
}

/// One line, which reads the same as a stream and as a whole reply.
fn without_generation(route: &Route, model: String, reason: &'static str) -> Response {
    let reply = OllamaReply::new(route, model, ReplyMessage::default());
    Json(OllamaReply { done: true, done_reason: Some(reason), ..reply }).into_response()
}

/// The next line, and whether more will follow.
async fn next_line(generation: &mut Generation, writer: &mut ReplyWriter, interval: Duration) -> (String, bool) {
    // The format has no comments, so it is an empty piece that keeps a silent stream open.
    let silence_ends = tokio::time::Instant::now() + interval;
    let reply = loop {
        match tokio::time::timeout_at(silence_ends, generation.next()).await {
            Ok(Some(Ok(update))) => match writer.write(update) {
                reply if reply.is_empty() => {}
                reply => break reply,
            },
            Ok(Some(Err(error))) => return (error_body(&error).to_string(), false),
            Ok(None) => {
                let empty = writer.write(Update::default());
                break writer.close(empty, generation);
            }
            Err(_) => break writer.write(Update::default()),
        }
    };
    (serde_json::to_string(&reply).expect("wire types have only string keys"), !reply.done)
}

impl OllamaReply {
    fn new(route: &Route, model: String, message: ReplyMessage) -> Self {
        let text = match route {
            Route::Chat => ReplyText::Chat { message: ReplyMessage { role: "assistant", ..message } },
            Route::Generate(_) => ReplyText::Generate { response: message.content, thinking: message.thinking },
        };
        let created_at = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        Self { model, created_at, text, logprobs: None, done: false, done_reason: None, context: None, metrics: None }
    }

    fn is_empty(&self) -> bool {
        let has_no_text = match &self.text {
            ReplyText::Chat { message } => {
                message.content.is_empty() && message.thinking.is_empty() && message.tool_calls.is_empty()
            }
            ReplyText::Generate { response, thinking } => response.is_empty() && thinking.is_empty(),
        };
        has_no_text && self.logprobs.is_none()
    }
}

struct ReplyWriter {
    route: Route,
    model: String,
    generator: Generator,
    /// A call is sent in one piece, so it is held until it ends.
    open_call: Option<OpenCall>,
    finish: Option<Finish>,
    arrived: Instant,
    loaded: Instant,
}

struct OpenCall {
    index: usize,
    name: String,
    arguments: String,
}

impl From<OpenCall> for OllamaCall {
    fn from(OpenCall { index, name, arguments }: OpenCall) -> Self {
        let arguments = if arguments.is_empty() { Map::new() } else { arguments_object(arguments) };
        Self { id: new_id("call_"), function: OllamaFunction { index, name, arguments } }
    }
}

impl ReplyWriter {
    fn write(&mut self, update: Update) -> OllamaReply {
        let mut message = ReplyMessage::default();
        for delta in update.deltas {
            match delta {
                Delta::Content(text) => message.content += &text,
                Delta::Reasoning(text) => message.thinking += &text,
                Delta::ToolCall { index, name } => {
                    let ended = self.open_call.replace(OpenCall { index, name, arguments: String::new() });
                    message.tool_calls.extend(ended.map(OllamaCall::from));
                }
                Delta::Arguments { text, .. } => self.open_call.iter_mut().for_each(|call| call.arguments += &text),
            }
        }
        if let Some(finish) = update.finish {
            // Clients run every call that they are given, so one that the limit cut short is left out.
            let is_whole = |call: &OpenCall| serde_json::from_str::<Value>(&call.arguments).is_ok();
            let last = self.open_call.take().filter(|call| finish != Finish::Length || is_whole(call));
            message.tool_calls.extend(last.map(OllamaCall::from));
            self.finish = Some(finish);
        }
        if let Route::Generate(Some(context)) = &mut self.route {
            context.add_to_reply(&message.content);
        }
        let logprobs = Some(update.logprobs).filter(|logprobs| !logprobs.is_empty());
        let logprobs = logprobs.map(|logprobs| ChatLogprobs::new(logprobs, &self.generator).content);
        OllamaReply { logprobs, ..OllamaReply::new(&self.route, self.model.clone(), message) }
    }

    /// Makes `reply` the last.
    fn close(&mut self, reply: OllamaReply, generation: &Generation) -> OllamaReply {
        let now = Instant::now();
        let first_token = generation.first_token_at().unwrap_or(now);
        let usage = generation.usage();
        let metrics = Metrics {
            total_duration: nanoseconds(now - self.arrived),
            load_duration: nanoseconds(self.loaded - self.arrived),
            prompt_eval_count: usage.prompt_tokens,
            prompt_eval_duration: nanoseconds(first_token - self.loaded),
            eval_count: usage.completion_tokens,
            eval_duration: nanoseconds(now - first_token),
        };
        let context = match &mut self.route {
            Route::Chat => None,
            Route::Generate(context) => context.take().map(Context::encode),
        };
        let done_reason = Some(if self.finish == Some(Finish::Length) { "length" } else { "stop" });
        OllamaReply { done: true, done_reason, context, metrics: Some(metrics), ..reply }
    }
}
