//! Mistral's chat formats, for a checkpoint that names one in `tekken.json` and has no template.

/// `$system` and the like stand for the parts that differ by version.
const FRAME: &str = "\
{%- set users = messages | selectattr('role', 'eq', 'user') | list | length %}
{%- set ns = namespace(user=0, system=[]) %}
{{- '<s>' }}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        $system
    {%- elif message.role == 'user' %}
        {%- set ns.user = ns.user + 1 %}
        {%- if tools and ns.user == $tools_at %}
            {{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
        {%- endif %}
        {%- set system = ns.system if ns.user == users else [] %}
        {{- '[INST]' ~ (system + [message.content]) | join('\\n\\n') ~ '[/INST]' }}
    {%- elif message.role == 'assistant' %}
        $reasoning
        {{- message.content.rstrip(' ') }}
        {%- for call in message.tool_calls %}
            $call
        {%- endfor %}
        {{- '</s>' }}
    {%- elif message.role == 'tool' %}
        {{- '[TOOL_RESULTS]' ~ $result ~ '[/TOOL_RESULTS]' }}
    {%- endif %}
    {%- for id in [message.tool_call_id] + (message.tool_calls or []) | map(attribute='id') | list %}
        {{- raise_exception('a call id must have 9 characters') if id and id | length != 9 else '' }}
    {%- endfor %}
{%- endfor %}";

const SYSTEM_IN_LAST_TURN: &str = "\
{{- raise_exception('the system message must come first') if ns.user else '' }}
        {%- set ns.system = ns.system + [message.content] %}";
const SYSTEM_TURN: &str = "{{- '[SYSTEM_PROMPT]' ~ message.content ~ '[/SYSTEM_PROMPT]' }}";
const REASONING: &str = "{{- '[THINK]' ~ message.thinking ~ '[/THINK]' if message.thinking else '' }}";

const CALL_IN_LIST: &str = "\
{%- set object = {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} %}
            {{- ('[TOOL_CALLS][' if loop.first else ', ') ~ object | tojson ~ (']' if loop.last else '') }}";
const CALL_WITH_ID: &str =
    "{{- '[TOOL_CALLS]' ~ call.function.name ~ '[CALL_ID]' ~ call.id ~ '[ARGS]' ~ call.function.arguments | tojson }}";
const CALL: &str = "{{- '[TOOL_CALLS]' ~ call.function.name ~ '[ARGS]' ~ call.function.arguments | tojson }}";

const RESULT_AS_JSON: &str = "{'content': message.content, 'call_id': message.tool_call_id} | tojson";
const RESULT_WITH_ID: &str = "message.tool_call_id ~ '[TOOL_CONTENT]' ~ message.content";

/// `reasons` says whether the vocabulary has `[THINK]`. Later versions come with a template.
pub(crate) fn tekken_template(version: u32, reasons: bool) -> Option<String> {
    let (system, tools_at, call, result) = match version {
        3 => (SYSTEM_IN_LAST_TURN, "users", CALL_IN_LIST, RESULT_AS_JSON),
        7 => (SYSTEM_TURN, "users", CALL_IN_LIST, RESULT_WITH_ID),
        11 => (SYSTEM_TURN, "users", CALL_WITH_ID, RESULT_WITH_ID),
        13 => (SYSTEM_TURN, "1", CALL, "message.content"),
        _ => return None,
    };
    let reasoning = if reasons { REASONING } else { "" };
    let parts =
        [("$system", system), ("$tools_at", tools_at), ("$reasoning", reasoning), ("$call", call), ("$result", result)];
    Some(parts.into_iter().fold(FRAME.into(), |template: String, (name, part)| template.replace(name, part)))
}
