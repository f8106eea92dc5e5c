//! llama.cpp's `POST /infill`, which editors use to complete code.

use axum::{
    extract::State,
    response::{Response, sse::Event},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    fields::token_limit,
    openai::Common,
    respond::{Writer, data, respond},
};
use crate::{ApiError, Finish, Generation, Input, RawPrompt, Update, Usage, app::AppState, body::JsonBody};

#[derive(Deserialize, JsonSchema)]
pub(super) struct InfillFields {
    /// The text before the cursor.
    input_prefix: Option<String>,
    /// The text after it.
    input_suffix: Option<String>,
    /// More text before the cursor, after `input_prefix`.
    prompt: Option<String>,
    /// Other files, which go before the prefix.
    input_extra: Option<Vec<ExtraFile>>,
    /// Another name for `max_tokens`.
    n_predict: Option<i64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ExtraFile {
    text: String,
}

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    let Common { mut options, stream, grammar_field, .. } = Common::parse(&body, 0)?;
    let fields: InfillFields = body.fields()?;
    let model = body.model();
    let _share = body.into_share();
    if fields.input_prefix.is_none() && fields.input_suffix.is_none() {
        return Err(ApiError::invalid("input_prefix", "this field is required"));
    }
    if options.choices != 1 {
        return Err(ApiError::unsupported("n", "this route gives one reply"));
    }
    options.max_tokens = token_limit("n_predict", fields.n_predict, 0)?.or(options.max_tokens);
    let extra = fields.input_extra.into_iter().flatten().map(|file| file.text + "\n\n");
    let prefix = extra.chain(fields.input_prefix).chain(fields.prompt).collect();
    let prompt = RawPrompt::Infill { prefix, suffix: fields.input_suffix.unwrap_or_default().into() };

    let generator = app.generator(model.as_deref()).await?;
    let started = generator.start(Input::Raw(vec![prompt]), options).await;
    let writer = Infill { model: generator.name().into(), stop: true, ..Infill::default() };
    respond(&app, started.map_err(|error| error.blaming("input_prefix", grammar_field))?, writer, stream).await
}

/// A whole reply, or the last event of a stream.
#[derive(Default, Serialize, JsonSchema)]
pub(super) struct Infill {
    content: String,
    model: String,
    stop: bool,
    /// `eos`, `word` or `limit`.
    stop_type: &'static str,
    stopping_word: String,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    tokens_cached: usize,
}

impl Infill {
    fn note(&mut self, finish: Option<Finish>) {
        self.stop_type = match finish {
            None => "none",
            Some(Finish::Stop | Finish::ToolCalls) => "eos",
            Some(Finish::Length) => "limit",
            Some(Finish::StopString(word)) => {
                self.stopping_word = word;
                "word"
            }
        };
    }

    fn count(&mut self, usage: Usage) {
        self.tokens_predicted = usage.completion_tokens;
        self.tokens_evaluated = usage.prompt_tokens;
        self.tokens_cached = usage.cached_tokens;
    }
}

impl Writer for Infill {
    type Whole = Self;

    fn whole(mut self, replies: Vec<Update>, usage: Usage) -> Self {
        for reply in replies {
            self.content = reply.content();
            self.note(reply.finish);
        }
        self.count(usage);
        self
    }

    fn open(&mut self, _: &Generation) -> Vec<Event> {
        Vec::new()
    }

    fn update(&mut self, update: Update) -> Vec<Event> {
        let event = data(json!({"content": update.content(), "stop": false}));
        self.note(update.finish);
        vec![event]
    }

    fn close(&mut self, usage: Usage) -> Vec<Event> {
        self.count(usage);
        vec![data(self)]
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![data(error.openai_body())]
    }
}
