//! `POST /api/generate`

use axum::{extract::State, response::Response};
use schemars::JsonSchema;
use serde::Deserialize;
use tailrace_prompt::Message;

use super::{
    context::Context,
    options::{Shared, content},
    reply::{Route, respond},
};
use crate::{ApiError, Input, RawPrompt, app::AppState, body::JsonBody};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct GenerateFields {
    /// With nothing to reply to, the model is only loaded.
    prompt: Option<String>,
    /// The model writes what goes between the prompt and this.
    suffix: Option<String>,
    system: Option<String>,
    /// In base64.
    images: Option<Vec<String>>,
    /// The prompt is continued as it stands, with no template.
    raw: Option<bool>,
    /// That of an earlier reply.
    context: Option<Vec<u32>>,
    #[schemars(skip)]
    template: Option<String>,
}

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    let shared = Shared::parse(&body)?;
    let fields: GenerateFields = body.fields()?;
    let is_raw = is_bare(fields.template.as_deref())? || fields.raw == Some(true);
    let suffix = fields.suffix;
    // Editors send their system prompt along with a suffix, and Ollama leaves it out.
    let barred: &[&str] = match (is_raw, &suffix) {
        (_, Some(_)) => &["context", "images"],
        (true, None) => &["system", "context", "images"],
        (false, None) => &[],
    };
    if let Some(&field) = barred.iter().find(|field| body.get(field).is_some()) {
        return Err(ApiError::unsupported(field, "it needs the chat template, so it cannot go with `raw` or `suffix`"));
    }
    let _share = body.into_share();

    let prompt = fields.prompt.unwrap_or_default();
    let mut kept = None;
    let input = match suffix {
        Some(suffix) => Some(Input::Raw(vec![RawPrompt::Infill { prefix: prompt, suffix: suffix.into() }])),
        None if prompt.is_empty() && fields.images.is_none() => None,
        None if is_raw => Some(Input::Raw(vec![RawPrompt::Text { text: prompt, add_special: true }])),
        None => {
            let context = kept.insert(Context::decode(&fields.context.unwrap_or_default())?);
            if let Some(system) = fields.system {
                context.system = system;
            }
            let mut input = context.to_chat();
            input.chat.reasoning_effort = shared.effort;
            input.push(Message::default(), content(fields.images, "images", Some(prompt.clone())));
            context.begin_turn(prompt);
            Some(Input::Chat(input))
        }
    };
    respond(&app, Route::Generate(kept), input, shared).await
}

/// Whether the template is the one that adds nothing, which some clients send in place of `raw`.
fn is_bare(template: Option<&str>) -> Result<bool, ApiError> {
    match template.unwrap_or_default().replace(' ', "").as_str() {
        "" => Ok(false),
        "{{.Prompt}}" => Ok(true),
        _ => Err(ApiError::unsupported("template", "Go templates are not run; write the prompt out, with `raw: true`")),
    }
}
