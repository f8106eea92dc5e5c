//! The fields that constrain a reply, and the header that names what was not enforced.

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tailrace_prompt::{Format, Unenforced};

use super::fields::{TextOr, required, unsupported_type};
use crate::ApiError;

pub(crate) const UNENFORCED_HEADER: HeaderName = HeaderName::from_static("x-tailrace-unenforced");

/// In Chat Completions and Completions alike. At most one may be set.
#[derive(Deserialize, JsonSchema)]
pub(super) struct FormatFields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<TextOr<Map<String, Value>>>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    /// Lark or GBNF.
    grammar: Option<String>,
    /// The same as `grammar`.
    guided_grammar: Option<String>,
    /// The same as `grammar`.
    ebnf: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct ResponseFormat {
    /// `text`, `json_object` or `json_schema`.
    r#type: String,
    json_schema: Option<NamedSchema>,
    /// Some clients put the schema here.
    schema: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct NamedSchema {
    schema: Option<Map<String, Value>>,
    /// Refuses a schema that cannot be enforced in full.
    strict: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct StructuredOutputs {
    json: Option<TextOr<Map<String, Value>>>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// Lark or GBNF.
    grammar: Option<String>,
    #[schemars(skip)]
    structural_tag: Option<Value>,
}

impl FormatFields {
    /// The one format that was asked for, and the field that asked.
    pub fn into_format(self) -> Result<(&'static str, Format), ApiError> {
        let outputs = self.structured_outputs.unwrap_or_default();
        if outputs.structural_tag.is_some() {
            let problem = "expected json, json_object, regex, choice or grammar";
            return Err(ApiError::unsupported("structured_outputs", problem));
        }
        let schema = |field, schema| Ok::<_, ApiError>((field, schema_format(field, schema)?));
        let asked = [
            ("response_format", self.response_format.map(ResponseFormat::into_format).transpose()?),
            schema("structured_outputs.json", outputs.json)?,
            ("structured_outputs.json_object", (outputs.json_object == Some(true)).then_some(Format::JsonObject)),
            ("structured_outputs.regex", outputs.regex.map(Format::Regex)),
            ("structured_outputs.choice", outputs.choice.map(Format::Choice)),
            ("structured_outputs.grammar", outputs.grammar.map(Format::Grammar)),
            schema("guided_json", self.guided_json)?,
            ("guided_regex", self.guided_regex.map(Format::Regex)),
            ("guided_choice", self.guided_choice.map(Format::Choice)),
            ("grammar", self.grammar.map(Format::Grammar)),
            ("guided_grammar", self.guided_grammar.map(Format::Grammar)),
            ("ebnf", self.ebnf.map(Format::Grammar)),
        ];
        let mut asked =
            asked.into_iter().filter_map(|(field, format)| Some((field, format.filter(|f| *f != Format::Text)?)));
        match (asked.next(), asked.next()) {
            (Some((first, _)), Some((second, _))) => Err(ApiError::invalid(second, format!("conflicts with {first}"))),
            (first, _) => Ok(first.unwrap_or(("tools", Format::Text))),
        }
    }
}

impl ResponseFormat {
    fn into_format(self) -> Result<Format, ApiError> {
        let NamedSchema { schema, strict } = self.json_schema.unwrap_or_default();
        format_of("response_format", &self.r#type, schema.or(self.schema), "json_schema.schema", strict)
    }
}

/// A format as `response_format` and the Responses API's `text.format` name it.
pub(super) fn format_of(
    field: &str,
    kind: &str,
    schema: Option<Map<String, Value>>,
    schema_field: &str,
    strict: Option<bool>,
) -> Result<Format, ApiError> {
    match kind {
        "text" => Ok(Format::Text),
        "json_object" if schema.is_none() => Ok(Format::JsonObject),
        "json_object" | "json_schema" => {
            let schema = required(schema, field, schema_field)?.into();
            Ok(Format::JsonSchema { schema, strict: strict == Some(true) })
        }
        other => Err(unsupported_type(field, other, "text, json_object or json_schema")),
    }
}

fn schema_format(field: &str, schema: Option<TextOr<Map<String, Value>>>) -> Result<Option<Format>, ApiError> {
    let parse = |schema| match schema {
        TextOr::Text(text) => serde_json::from_str(&text).map_err(|error| ApiError::invalid(field, error)),
        TextOr::Other(schema) => Ok(Value::Object(schema)),
    };
    Ok(schema.map(parse).transpose()?.map(|schema| Format::JsonSchema { schema, strict: false }))
}

/// No header when everything is enforced.
pub(super) fn unenforced_header(unenforced: &Unenforced) -> HeaderMap {
    let value = unenforced.summary().map(|text| HeaderValue::try_from(text).expect("a summary is printable ASCII"));
    value.map(|value| (UNENFORCED_HEADER, value)).into_iter().collect()
}
