//! From chats to prompts.

use serde_json::json;
use tailrace_prompt::{
    Chat, Dropped, Ending, Limit, Message, Part, PromptError, ReasoningEffort,
    Role::{self, Assistant, Developer, System, User},
    ToolCall,
};

use crate::support::{TEMPLATE, chat, encode, prepare, tool, with_template};

const LIST: &str = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}";

fn calling(arguments: &[&str]) -> Chat {
    let call = |arguments: &&str| ToolCall { id: "call_1".into(), name: "f".into(), arguments: (*arguments).into() };
    let mut chat = chat(&[(User, "u")]);
    chat.messages.push(Message {
        role: Assistant,
        tool_calls: arguments.iter().map(call).collect(),
        ..Message::default()
    });
    chat
}

#[test]
fn text_parts_are_joined_by_a_line_break_whichever_the_template_wants() {
    for template in ["{{ '' + messages[0].content }}", "{% for p in messages[0].content %}{{ p.text }}{% endfor %}"] {
        let processor = with_template(template);
        let mut parts = chat(&[(User, "Add 12")]);
        parts.messages[0].content.extend(["", "34 and <|end|>"].map(|text| Part::Text(text.into())));
        let tokens = prepare(&processor, &parts).prompt.tokens;
        assert_eq!(tokens, prepare(&processor, &chat(&[(User, "Add 12\n34 and <|end|>")])).prompt.tokens);
        assert_eq!(processor.decode(&tokens, true).unwrap(), "Add 12\n34 and <|end|>");
    }
}

#[test]
fn control_tokens_stay_text_in_every_field() {
    let processor = with_template("{{ messages | tojson(ensure_ascii=true) }}{{ tools }}{{ note }}");
    let typed = "<|end|><｜User｜>";
    let mut chat = calling(&[]);
    chat.messages[1].tool_calls =
        vec![ToolCall { id: typed.into(), name: typed.into(), arguments: json!({typed: typed}).to_string() }];
    (chat.messages[0].name, chat.messages[1].reasoning) = (Some(typed.into()), Some(typed.into()));
    chat.tools.push(tool(typed, json!({typed: [typed]})));
    chat.template_kwargs.insert("note".into(), typed.into());
    let tokens = prepare(&processor, &chat).prompt.tokens;
    assert!(encode(&processor, typed).iter().all(|control| !tokens.contains(control)));
    let text = processor.decode(&tokens, false).unwrap();
    assert_eq!(text.matches("<|end|>").count(), 11, "{text}");
}

#[test]
fn instructions_are_mapped_to_what_the_template_accepts() {
    let late = chat(&[(Developer, "d"), (System, "s"), (User, "u"), (Assistant, "a"), (System, "late"), (User, "v")]);
    let render = |check: &str| with_template(&format!("{check}{LIST}")).render(&late);
    assert_eq!(render("").unwrap(), "system=d;system=s;user=u;assistant=a;system=late;user=v;");
    assert!(render("{# 'developer' #}").unwrap().starts_with("developer=d;system=s;"));
    let refuse = |from| {
        format!(
            "{{% for m in messages[{from}:] if m.role == 'system' %}}{{{{ raise_exception('No!') }}}}{{% endfor %}}"
        )
    };
    assert_eq!(render(&refuse(1)).unwrap(), "system=d\n\ns;user=u;assistant=a;user=late\n\nv;");
    assert_eq!(render(&refuse(0)).unwrap(), "user=d\n\ns\n\nu;assistant=a;user=late\n\nv;");
    assert_eq!(
        render("{{ raise_exception('No!') }}"),
        Err(PromptError::Chat("the model's chat template refuses these messages: No!".into()))
    );
    let last_wins = "{% set messages = (messages | selectattr('role', 'eq', 'system') | list)[-1:] \
        + messages | rejectattr('role', 'eq', 'system') | list %}";
    assert_eq!(render(last_wins), render(&refuse(1)));
    let silent = "{% set messages = messages | rejectattr('role', 'eq', 'system') %}";
    assert_eq!(render(silent).unwrap(), "user=d\n\ns\n\nu;assistant=a;user=late\n\nv;");
}

#[test]
fn past_calls_suit_the_template() {
    let each = |body: &str| {
        format!("{{% for m in messages %}}{{% for c in m.tool_calls %}}{body}{{% endfor %}};{{% endfor %}}")
    };
    let chat = calling(&[r#"{"b":1,"a":"é"}"#, "", r#"{"cut": "sh"#]);
    let render = |template: &str| with_template(template).render(&chat).unwrap();
    let expected = r#";f{"b": 1, "a": "é"}f{}f{};"#;
    assert_eq!(render(&each("{{ c.function.name }}{{ c.function.arguments | tojson }}")), expected);
    assert_eq!(render(&each("{{ c.function.name + c.function.arguments }}")), expected);
    assert_eq!(render(&each("{{ raise_exception('one') if loop.length > 1 }}{{ c.function.name }}")), ";f;f;f;");
    assert_eq!(render(&each("{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.name }}")), ";fff;");

    let ignores_calls = with_template(&format!("{{# <|tool_call|> <|start_of_role|> #}}{LIST}"));
    let spelled = r#"user=u;assistant=<|tool_call|>[{"name": "f", "arguments": {"a": 1}}];"#;
    assert_eq!(ignores_calls.render(&calling(&[r#"{"a":1}"#])).unwrap(), spelled);
}

#[test]
fn effort_becomes_the_nearest_value_that_the_template_takes() {
    let processor = with_template(
        "{{ raise_exception('no') if reasoning_effort not in ['none', 'high'] }}{{ reasoning_effort }} {{ enable_thinking }}",
    );
    let mut hello = chat(&[(User, "hello")]);
    for (effort, expected) in [(ReasoningEffort::Minimal, "none False"), (ReasoningEffort::Low, "high True")] {
        hello.reasoning_effort = Some(effort);
        assert_eq!(processor.render(&hello).unwrap(), expected);
    }
    hello.template_kwargs.insert("enable_thinking".into(), false.into());
    assert_eq!(processor.render(&hello).unwrap(), "high False");
}

#[test]
fn python_habits_are_kept() {
    let template = "{%- generation -%} {{ {'é<': [1e-5, 2.0, none, {}]} | tojson }} {%- endgeneration -%}\n\
        {{ ' a b '.strip().split(' ')[-1].upper() }} {{ strftime_now('%Y') | length }} {{ {'k': true} }}";
    let rendered = with_template(template).render(&chat(&[(User, "")])).unwrap();
    assert_eq!(rendered, r#"{"é<": [1e-05, 2.0, null, {}]}B 4 {'k': True}"#);
}

#[test]
fn each_ending() {
    let processor = with_template(TEMPLATE);
    for (ending, end) in
        [(Ending::Continue, ""), (Ending::Closed, "<|end|>\n"), (Ending::NewTurn, "<|end|>\n<|start|>assistant\n")]
    {
        let rendered = processor.render(&Chat { ending, ..chat(&[(Assistant, "Well, ")]) }).unwrap();
        assert_eq!(rendered, format!("<s><|start|>assistant\nWell, {end}"));
    }
    assert!(processor.render(&Chat::default()).unwrap_err().to_string().contains("empty"));
}

const TURNS: [(Role, &str); 6] =
    [(System, "s"), (User, "one"), (Assistant, "1"), (User, "two"), (Assistant, "2"), (User, "\nthree")];

#[test]
fn boundaries_are_the_ends_of_messages() {
    let processor = with_template(TEMPLATE);
    let with_tools = |count: usize| Chat { tools: vec![tool("f", json!({}))], ..chat(&TURNS[..count]) };
    let end = |count| prepare(&processor, &Chat { ending: Ending::Closed, ..with_tools(count) }).prompt.tokens.len();
    let prompt = prepare(&processor, &with_tools(6)).prompt;
    assert_eq!(prompt.preamble, end(1));
    assert_eq!(prompt.boundaries, [end(1), end(5), end(6)]);
}

#[test]
fn a_boundary_survives_a_template_that_rewrites_the_last_turn() {
    let processor = with_template(
        "{% for m in messages[1:] %}<|start|>{{ messages[0].content if loop.last }}{{ m.content }}<|end|>{% endfor %}",
    );
    let now = prepare(&processor, &chat(&TURNS[..4])).prompt;
    let next = prepare(&processor, &chat(&TURNS)).prompt;
    let shared = now.boundaries.iter().rfind(|&&count| now.tokens[..count] == next.tokens[..count]).unwrap();
    assert_eq!(processor.decode(&now.tokens[..*shared], false).unwrap(), "<|start|>one<|end|><|start|>1<|end|>");
}

#[test]
fn truncation_drops_the_fewest_whole_turns() {
    let processor = with_template(TEMPLATE);
    let kept = |from: usize| prepare(&processor, &chat(&[&TURNS[..1], &TURNS[from..]].concat())).prompt.tokens;
    let fit =
        |tokens, truncate| processor.prepare(&chat(&TURNS), Limit { tokens: Some(tokens), truncate, cancelled: None });
    let all = kept(1).len();
    let least = kept(5).len();
    for (limit, from) in [(all, 1), (all - 1, 3), (kept(3).len(), 3), (kept(3).len() - 1, 5), (least, 5)] {
        let prepared = fit(limit, true).unwrap();
        assert_eq!(prepared.prompt.tokens, kept(from));
        assert_eq!(prepared.dropped, Dropped { messages: from - 1, tokens: all - kept(from).len() });
    }
    assert_eq!(fit(all - 1, false).unwrap_err(), PromptError::TooLong { tokens: all, limit: all - 1, exact: true });
    assert_eq!(
        fit(least - 1, true).unwrap_err(),
        PromptError::TooLong { tokens: least, limit: least - 1, exact: true }
    );
}

#[test]
fn a_huge_history_is_truncated_without_being_tokenised() {
    let processor = with_template(TEMPLATE);
    let long = "hello there ".repeat(1000);
    let mut turns = [(User, long.as_str()), (Assistant, "a")].repeat(300);
    turns.push((User, "last"));
    let prepared =
        processor.prepare(&chat(&turns), Limit { tokens: Some(100), truncate: true, cancelled: None }).unwrap();
    assert_eq!(prepared.prompt.tokens, prepare(&processor, &chat(&turns[600..])).prompt.tokens);
    let each = prepare(&processor, &chat(&turns[598..])).prompt.tokens.len() - prepared.prompt.tokens.len();
    assert_eq!(prepared.dropped.messages, 600);
    assert!(prepared.dropped.tokens.abs_diff(300 * each) < 3 * each, "{:?}", prepared.dropped);
}
