//! Every way that a request can fail, whichever protocol it came by.

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::Serialize;
use tailrace_prompt::PromptError;
use tailrace_types::{EngineError, Overflow};

/// Messages quote the client's input, which may be megabytes long.
const MAX_MESSAGE_BYTES: usize = 1000;

/// A refusal or a failure, with its cause in words.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub(crate) status: StatusCode,
    /// A stable label. Unlike the message it never quotes the request, so it is safe to log.
    pub(crate) code: &'static str,
    pub(crate) message: String,
    pub(crate) param: Option<String>,
    /// For Anthropic's clients, where they look for other words.
    anthropic_message: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct ErrorBody {
    /// Only in the Messages API.
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    error: ErrorDetail,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetail {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: &'static str,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: shortened(message.into()), param: None, anthropic_message: None }
    }

    /// A 400 about one field of the request.
    pub(crate) fn invalid(param: impl Into<String>, problem: impl std::fmt::Display) -> Self {
        let param = shortened(param.into());
        let error = Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{param}: {problem}"));
        Self { param: Some(param), ..error }
    }

    /// A 400 about a field that would change the answer, and that this server cannot honour.
    pub(crate) fn unsupported(param: impl Into<String>, problem: impl std::fmt::Display) -> Self {
        Self::invalid(param, problem).with_code("unsupported_parameter")
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }

    pub(crate) fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause.to_string())
    }

    pub(crate) fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    /// Names the field behind a refusal from the pipeline, which knows no protocol's spelling.
    pub(crate) fn blaming(mut self, prompt_field: &str, grammar_field: &str) -> Self {
        if self.status == StatusCode::BAD_REQUEST && self.param.is_none() {
            self.param = Some(if self.code == "invalid_grammar" { grammar_field } else { prompt_field }.into());
        }
        self
    }

    fn kind(&self) -> &'static str {
        match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        }
    }

    fn detail(&self, kind: &'static str) -> ErrorDetail {
        ErrorDetail { message: self.message.clone(), r#type: kind, param: self.param.clone(), code: self.code }
    }

    pub(crate) fn openai_body(&self) -> ErrorBody {
        ErrorBody { r#type: None, error: self.detail(self.kind()) }
    }

    pub(crate) fn anthropic_body(&self) -> ErrorBody {
        let kind = match self.status {
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => self.kind(),
        };
        let message = self.anthropic_message.as_ref().unwrap_or(&self.message).clone();
        ErrorBody { r#type: Some("error"), error: ErrorDetail { message, ..self.detail(kind) } }
    }
}

/// Cuts the middle out of a long message: its start names the field and its end says what was expected.
fn shortened(mut message: String) -> String {
    if message.len() > MAX_MESSAGE_BYTES {
        let head = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
        let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
        message.replace_range(head..tail, "…");
    }
    message
}

impl From<Overflow> for ApiError {
    fn from(overflow: Overflow) -> Self {
        let tokens = overflow.prompt_tokens;
        // A prompt that exactly fills the context is too long by the reply's one token.
        let most = overflow.limit.min(tokens.saturating_sub(1));
        let message = format!("prompt is too long: {tokens} tokens > {most} maximum. {}", overflow.advice());
        let error = Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", overflow.to_string());
        Self { anthropic_message: Some(message), ..error }
    }
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        let (status, code) = match error {
            EngineError::EmptyPrompt => (StatusCode::BAD_REQUEST, "empty_prompt"),
            EngineError::ContextExceeded(overflow) => return overflow.into(),
            EngineError::UnknownToken { .. } => (StatusCode::BAD_REQUEST, "invalid_value"),
            EngineError::Constraint(_) => (StatusCode::BAD_REQUEST, "invalid_grammar"),
            EngineError::QueueFull { .. } => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            EngineError::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            EngineError::Failed(_) => (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed"),
        };
        Self::new(status, code, error.to_string())
    }
}

impl From<PromptError> for ApiError {
    fn from(error: PromptError) -> Self {
        let code = match error {
            PromptError::Chat(_) => "invalid_prompt",
            PromptError::Image(_) | PromptError::BadImage { .. } => "invalid_image",
            PromptError::TooLong { .. } => "context_length_exceeded",
            PromptError::Cancelled => "cancelled",
            PromptError::UnknownToken { .. } => "invalid_value",
            PromptError::Grammar(_) => "invalid_grammar",
        };
        Self::new(StatusCode::BAD_REQUEST, code, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.openai_body())).into_response();
        let headers = response.headers_mut();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            StatusCode::UNAUTHORIZED => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        // For the layers above, which log the code and reshape the body for Anthropic's and Ollama's clients.
        response.extensions_mut().insert(self);
        response
    }
}
