//! Histories that a template would refuse, or lose part of.

use serde_json::json;
use tailrace_prompt::{Chat, Detail, Image, Message, Part, Role, ToolCall};

use crate::support::{TEMPLATE, chat, tool, with_template};

/// The user and the assistant must alternate, and nobody else may speak.
const ALTERNATING: &str = "{% for m in messages %}\
    {{ raise_exception('alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}\
    {{ m.role }}={{ m.content }};{% endfor %}";

/// Calls and results stand outside the alternation. Only the user shows images, and reasoning is a part.
const WITH_CALLS: &str = "{% set ns = namespace(turn=0) %}{% for m in messages %}\
    {% if m.role in ['user', 'assistant'] and not m.tool_calls %}\
    {{ raise_exception('alternate') if m.role != ['user', 'assistant'][ns.turn % 2] }}{% set ns.turn = ns.turn + 1 %}\
    {% elif m.role == 'system' and not loop.first %}{{ raise_exception('system') }}{% endif %}\
    {{ raise_exception('empty') if m.role == 'assistant' and not m.content and not m.tool_calls }}\
    {{ m.role }}={% if m.content is string or m.role == 'tool' %}{{ m.content | string }}{% else %}\
    {% for p in m.content %}{{ '(' ~ p.thinking ~ ')' if p.type == 'thinking' else p.text or '<image>' }}{% endfor %}\
    {% endif %}{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %};{% endfor %}";

/// A message for each letter: system, developer, user, assistant, empty reply, thought, call, two calls or result.
/// Each says its place, and a capital has an image too.
pub fn history(letters: &str) -> Chat {
    let message = |(place, letter): (usize, char)| {
        let say = |role| Message::text(role, format!("#{place}#"));
        let call = |id: &str| ToolCall {
            id: id.into(),
            name: "f".into(),
            arguments: json!({"a": format!("#{place}#")}).to_string(),
        };
        let calling = |tool_calls| Message { role: Role::Assistant, tool_calls, ..Message::default() };
        let mut message = match letter.to_ascii_lowercase() {
            's' => say(Role::System),
            'd' => say(Role::Developer),
            'u' => say(Role::User),
            'a' => say(Role::Assistant),
            'e' => Message::text(Role::Assistant, ""),
            't' => Message { reasoning: Some("hm".into()), ..say(Role::Assistant) },
            'c' => calling(vec![call("1")]),
            'p' => calling(vec![call("2"), call("1")]),
            _ => Message { tool_call_id: Some("1".into()), ..say(Role::Tool) },
        };
        let image = Part::Image(Image { bytes: [].into(), detail: Detail::High });
        message.content.extend(letter.is_uppercase().then_some(image));
        message
    };
    Chat { messages: letters.chars().enumerate().map(message).collect(), ..Chat::default() }
}

#[test]
fn any_history_becomes_alternating_turns() {
    let processor = with_template(ALTERNATING);
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"#1#\"}}\n</tool_call>";
    for (letters, expected) in [
        ("duu", "user=#0#\n\n#1#\n\n#2#;".to_owned()),
        ("uaau", "user=#0#;assistant=#1#\n\n#2#;user=#3#;".into()),
        ("au", "user=[The conversation began earlier.];assistant=#0#;user=#1#;".into()),
        ("ucru", format!("user=#0#;assistant={call};user=[Result from f]\n#2#\n\n#3#;")),
        ("ru", "user=[Result from a tool]\n#0#\n\n#1#;".into()),
    ] {
        assert_eq!(processor.render(&history(letters)).unwrap(), expected);
    }
}

#[test]
fn calls_and_results_keep_their_roles_where_the_template_has_them() {
    let processor = with_template(WITH_CALLS);
    for (letters, expected) in [
        ("suu", "system=#0#;user=#1#\n\n#2#;"),
        ("ucru", "user=#0#;assistant=f();tool=#2#\n\n#3#;"),
        ("ucrs", "user=#0#;assistant=f();tool=#2#\n\n#3#;"),
        ("ucu", "user=#0#;assistant=f();tool=[The call returned no result.]\n\n#2#;"),
        ("ueu", "user=#0#\n\n#2#;"),
        ("utu", "user=#0#;assistant=(hm)#1#;user=#2#;"),
        (
            "ucR",
            "user=#0#;assistant=f();tool=#2#\n[The image follows.];assistant=[Waiting for the image.];user=<image>;",
        ),
    ] {
        assert_eq!(processor.render(&history(letters)).unwrap(), expected);
    }
}

#[test]
fn a_growing_chat_keeps_its_beginning() {
    for processor in [ALTERNATING, WITH_CALLS].map(with_template) {
        let letters = "duuscrscruaautueucua";
        let renderings: Vec<_> =
            (1..=letters.len()).map(|end| processor.render(&history(&letters[..end])).unwrap()).collect();
        for pair in renderings.windows(2) {
            assert!(pair[1].starts_with(pair[0].trim_end_matches(';')), "{pair:?}");
        }
    }
}

#[test]
fn tools_that_a_template_leaves_out_join_the_system_prompt() {
    let processor =
        with_template("{# <｜tool▁calls▁begin｜> #}{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}");
    let tools = vec![tool("f", json!({"type": "object"}))];
    let rendered = processor.render(&Chat { tools, ..chat(&[(Role::User, "u")]) }).unwrap();
    let expected = "system=You can call these functions:\n\
        {\"name\": \"f\", \"description\": \"\", \"parameters\": {\"type\": \"object\"}}\n\nWrite a call like this:\n\
        <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function_name<｜tool▁sep｜>{\"parameter\": \"value\"}\
        <｜tool▁call▁end｜><｜tool▁calls▁end｜>;user=u;";
    assert_eq!(rendered, expected);
}

#[test]
fn a_call_format_with_no_parser_is_found_at_the_start() {
    assert!(!with_template(TEMPLATE).has_unreadable_calls());
    for call in ["{{ call.function.name }} with a=b", "[{{ call.function.name }}(a='b')]"] {
        assert!(with_template(&TEMPLATE.replace("{{ call.function | tojson }}", call)).has_unreadable_calls());
    }
}
