//! `POST /api/chat`

use axum::{extract::State, response::Response};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tailrace_prompt::{Ending, Message, Role, ToolCall};

use super::{
    options::{Shared, content},
    reply::{Route, respond},
};
use crate::{
    ApiError, ChatInput, Input,
    api::{
        fields::{Function, Speaker, indexed},
        history::arguments_text,
    },
    app::AppState,
    body::JsonBody,
    json,
};

#[derive(Deserialize, JsonSchema)]
pub(in crate::api) struct OllamaChatFields {
    /// With none, the model is only loaded. A last message of the assistant's is continued.
    messages: Option<Vec<OllamaMessage>>,
    tools: Option<Vec<OllamaTool>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OllamaMessage {
    /// `system`, `user`, `assistant` or `tool`, in any case.
    role: String,
    content: Option<String>,
    thinking: Option<String>,
    /// In base64.
    images: Option<Vec<String>>,
    tool_calls: Option<Vec<OllamaPastCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OllamaPastCall {
    id: Option<String>,
    function: OllamaPastFunction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OllamaPastFunction {
    name: String,
    arguments: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OllamaTool {
    function: Function,
}

pub(super) async fn create(State(app): AppState, body: JsonBody) -> Result<Response, ApiError> {
    let shared = Shared::parse(&body)?;
    let mut input = body.fields::<OllamaChatFields>()?.translate()?;
    let _share = body.into_share();
    input.chat.reasoning_effort = shared.effort;
    let input = (!input.chat.messages.is_empty()).then_some(Input::Chat(input));
    respond(&app, Route::Chat, input, shared).await
}

impl OllamaChatFields {
    fn translate(self) -> Result<ChatInput, ApiError> {
        let mut input = ChatInput::default();
        input.chat.tools = self.tools.into_iter().flatten().map(|tool| tool.function.into()).collect();
        let mut unanswered = Vec::new();
        for (index, (message, path)) in indexed(self.messages.unwrap_or_default(), "messages").enumerate() {
            let role: Speaker = json::typed(Value::from(message.role.to_lowercase()), &format!("{path}.role"))?;
            let mut turn = Message { role: role.into(), source_index: Some(index), ..Message::default() };
            match turn.role {
                Role::Assistant => {
                    turn.reasoning = message.thinking.filter(|text| !text.is_empty());
                    let calls = message.tool_calls.into_iter().flatten().enumerate();
                    turn.tool_calls = calls.map(|(number, call)| call.into_call(index, number)).collect();
                    unanswered.clone_from(&turn.tool_calls);
                }
                Role::Tool => {
                    let name = message.tool_name.filter(|name| !name.is_empty());
                    let id = answered_call(&mut unanswered, message.tool_call_id.as_deref(), name.as_deref());
                    turn.tool_call_id = Some(id.unwrap_or_default());
                    turn.name = name;
                }
                _ => {}
            }
            input.push(turn, content(message.images, &format!("{path}.images"), message.content));
        }
        let is_open = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
        // Some clients end with an empty message, which stands for the reply to come.
        if input.chat.messages.pop_if(|last| is_open(last) && last.content.is_empty()).is_none()
            && input.chat.messages.last().is_some_and(is_open)
        {
            input.chat.ending = Ending::Continue;
        }
        Ok(input)
    }
}

impl OllamaPastCall {
    /// Most clients drop a call's id. One made from its place is the same in every turn, as the prefix cache needs.
    fn into_call(self, message: usize, number: usize) -> ToolCall {
        let id = self.id.filter(|id| !id.is_empty()).unwrap_or_else(|| format!("call_{message}_{number}"));
        ToolCall { id, name: self.function.name, arguments: arguments_text(self.function.arguments) }
    }
}

/// A result answers the call with its id, or else the first with its name, or else the first.
fn answered_call(unanswered: &mut Vec<ToolCall>, id: Option<&str>, name: Option<&str>) -> Option<String> {
    let by_id = unanswered.iter().position(|call| Some(call.id.as_str()) == id);
    let position = by_id.or_else(|| unanswered.iter().position(|call| Some(call.name.as_str()) == name)).unwrap_or(0);
    (position < unanswered.len()).then(|| unanswered.remove(position).id)
}
