//! Reads one tool call.

use serde_json::{Map, Value};

use super::{
    literal::LiteralArguments,
    scan::{Match, Nesting, Progress, match_words},
    shape::Toolbox,
    syntax::Arguments,
    xml::XmlArguments,
};

/// The heads of a call that is a JSON object with its name first, so that its arguments can be streamed.
const JSON_HEADS: [&str; 2] = [r#"{ "name" : " NAME " , "arguments" :"#, r#"{ "name" : " NAME " , "parameters" :"#];
/// Text that has not become a head by this length is not one.
const MAX_HEAD: usize = 512;

#[derive(Debug, Clone)]
enum Stage {
    Head,
    /// A header has named the function, so only its arguments are to come.
    Addressed(String),
    Json {
        nesting: Nesting,
        in_object: bool,
    },
    Xml(XmlArguments),
    Literal(LiteralArguments),
    /// The members that follow the arguments in the call's object.
    Rest(Nesting),
    /// An object in any other order, which is read whole.
    Object(Nesting),
}

#[derive(Debug, Clone)]
pub(super) struct Call {
    stage: Stage,
    head: String,
    /// With no marker before it, JSON is a call only if it names one of the tools.
    unmarked: bool,
    pub name: Option<String>,
    /// JSON text.
    pub arguments: String,
}

impl Call {
    pub fn new(unmarked: bool) -> Self {
        Self { stage: Stage::Head, head: String::new(), unmarked, name: None, arguments: String::new() }
    }

    pub fn addressed(name: &str) -> Self {
        Self { stage: Stage::Addressed(name.into()), ..Self::new(false) }
    }

    pub fn push(&mut self, c: char, toolbox: &Toolbox) -> Progress {
        match &mut self.stage {
            Stage::Head => return self.push_head(c, toolbox),
            Stage::Xml(xml) => return xml.push(c, &mut self.arguments),
            Stage::Literal(literal) => return literal.push(c, &mut self.arguments),
            Stage::Addressed(_) if c.is_whitespace() => {}
            Stage::Addressed(_) if c != '{' => return Progress::Broken(String::new()),
            Stage::Addressed(name) => {
                self.name = Some(std::mem::take(name));
                self.arguments.push(c);
                self.stage = Stage::Json { nesting: Nesting::inside(), in_object: false };
            }
            Stage::Json { nesting, in_object } => {
                self.arguments.push(c);
                if nesting.closes(c) {
                    if !*in_object {
                        return Progress::Done(String::new());
                    }
                    self.stage = Stage::Rest(Nesting::inside());
                }
            }
            // Models sometimes forget the object's closing brace.
            Stage::Rest(nesting) if c == '<' && !nesting.in_string => return Progress::Done(c.into()),
            Stage::Rest(nesting) => {
                if nesting.closes(c) {
                    return Progress::Done(String::new());
                }
            }
            Stage::Object(nesting) => {
                self.head.push(c);
                if nesting.closes(c) {
                    let end = if self.read_object(toolbox).is_some() { Progress::Done } else { Progress::Broken };
                    return end(String::new());
                }
            }
        }
        Progress::More
    }

    /// Whether the arguments are valid JSON, or the start of it if `so_far`.
    pub fn is_sound(&self, so_far: bool) -> bool {
        let parsed = serde_json::from_str::<Value>(&self.arguments);
        self.name.is_some() && parsed.map_or_else(|error| so_far && error.is_eof(), |_| true)
    }

    /// Whether a marker has announced the call, and all that has followed could still lead to its name.
    pub fn awaits_name(&self) -> bool {
        !self.unmarked
            && match self.stage {
                // A lone word after a call may be a name, but is more likely prose.
                Stage::Head => !self.head.chars().all(char::is_alphanumeric),
                Stage::Object(_) => serde_json::from_str::<Value>(&self.head).is_err_and(|error| error.is_eof()),
                _ => false,
            }
    }

    fn push_head(&mut self, c: char, toolbox: &Toolbox) -> Progress {
        self.head.push(c);
        let syntax = toolbox.syntax;
        let markers = || syntax.openers.iter().chain(syntax.leads);
        let mut text = self.head.trim_start();
        while let Some(rest) = markers().filter_map(|marker| text.strip_prefix(marker)).min_by_key(|rest| rest.len()) {
            // `[` is a lead, and also the start of `[TOOL_CALLS]`.
            if markers().any(|marker| marker.len() > text.len() && marker.starts_with(text)) {
                break;
            }
            text = rest.trim_start();
        }

        let in_object = text.starts_with('{');
        let style = if in_object { Arguments::Json } else { syntax.arguments };
        let brace = matches!(style, Arguments::Json).then_some("{");
        let heads = if in_object { &JSON_HEADS } else { syntax.heads };
        let best = heads.iter().map(|head| match_words(text, head.split(' ').chain(brace))).max();
        match best.unwrap_or(Match::No) {
            Match::Whole(name) => {
                let tool = toolbox.tools.iter().find(|tool| tool.name == name);
                if self.unmarked && tool.is_none() {
                    return Progress::Broken(String::new());
                }
                let schemas = tool.and_then(|tool| tool.parameters.as_ref()?.get("properties"));
                let properties = || schemas.cloned().unwrap_or_default();
                self.stage = match style {
                    Arguments::Json => Stage::Json { nesting: Nesting::inside(), in_object },
                    Arguments::Xml(elements) => Stage::Xml(XmlArguments::new(elements, properties())),
                    Arguments::Python => Stage::Literal(LiteralArguments::new(')', properties())),
                    Arguments::Gemma => Stage::Literal(LiteralArguments::new('}', properties())),
                };
                self.name = Some(name.to_owned());
                self.arguments.push('{');
                // A head that ends in `<` has read the start of the first tag.
                if c == '<' { self.push(c, toolbox) } else { Progress::More }
            }
            _ if self.head.len() > MAX_HEAD => Progress::Broken(String::new()),
            Match::No if in_object => {
                let object = text.to_owned();
                self.head.clear();
                self.stage = Stage::Object(Nesting::default());
                object.chars().map(|c| self.push(c, toolbox)).last().unwrap_or(Progress::More)
            }
            Match::No if !markers().any(|marker| marker.starts_with(text)) => Progress::Broken(String::new()),
            _ => Progress::More,
        }
    }

    fn read_object(&mut self, toolbox: &Toolbox) -> Option<()> {
        let object: Value = serde_json::from_str(&self.head).ok()?;
        let name = object["name"].as_str()?;
        let given = object.get("arguments").or(object.get("parameters"));
        if self.unmarked && (given.is_none() || toolbox.tools.iter().all(|tool| tool.name != name)) {
            return None;
        }
        self.arguments = match given.unwrap_or(&Value::Null) {
            Value::Null => "{}".into(),
            Value::String(json) => serde_json::from_str::<Map<_, _>>(json).ok().map(|_| json.clone())?,
            object => object.as_object().map(|_| object.to_string())?,
        };
        self.name = Some(name.to_owned());
        Some(())
    }
}
