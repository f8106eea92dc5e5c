//! A client's own grammar, in Lark or GBNF.

use serde_json::json;
use tailrace_prompt::{Chat, Format, Rules};

use crate::{
    constrained::{Case, hello, refusal},
    support::{tool, with_format},
};

fn matches(grammar: &str, fitting: &[&str], unfitting: &[&str]) {
    Case::try_format(Format::Grammar(grammar.into())).unwrap().check(fitting, unfitting);
}

#[test]
fn lark_is_honoured() {
    let sums = "?start: sum // a \"comment\nsum: INT | sum \"+\" INT\n%import common.INT\n%ignore \" \"";
    matches(sums, &["1", "12 + 3+4"], &["", "1+", "a"]);
    matches("%llguidance {}\nstart: \"%json&\" /[@~]/ \"a\"~2", &["%json&@aa"], &["%json&@a"]);
    let case = Case::try_format(Format::Grammar(r#"start: "=" %json {"type": "array", "uniqueItems": true}"#.into()));
    assert_eq!(case.as_ref().unwrap().unenforced(), "#/uniqueItems");
    case.unwrap().check(&["=[1]"], &["=1"]);
}

#[test]
fn gbnf_is_honoured() {
    let list = "# Items\nroot ::= list-item{1,2}\nlist-item ::= \"- \" [^\\n\\x2d]+ (\n \"\\n\" | \"\\u00e9#\" )";
    matches(list, &["- a\n", "- a/\n- bé#"], &["", "- -\n", "- a\n- a\n- a\n"]);
    matches(r#"root ::= | "ab"+? [a\]-]{0} [x-z-] ."#, &["", "-é", "ababy\n"], &["abby.", "a."]);
}

/// A lexer that took the longest token would let `space` swallow the line's end.
#[test]
fn recursive_gbnf_is_matched_by_character() {
    let lines = r#"root ::= (term "\n")+
        term ::= [a-z]+ space | "(" term ")" | "if"+ "!"
        space ::= [ \n]*"#;
    matches(lines, &["a\n", "((ab ))\nifs \n\n", "ifif!\n"], &["(a\n", "a", "iff!\n"]);
}

#[test]
fn a_grammar_stands_beside_tools() {
    let chat = Chat { tools: vec![tool("f", json!({}))], ..hello() };
    let rules = Rules { format: Format::Grammar("start: r0\nr0: TEXT\nTEXT: \"no\"".into()), ..Rules::default() };
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
    Case::new(with_format("hermes", ""), &chat, rules).check(&["no", call], &["yes"]);
}

#[test]
fn a_faulty_grammar_is_refused_with_the_cause() {
    for (grammar, cause) in [
        ("root ::= absent", "no rule `absent`"),
        ("main ::= \"a\"", "no rule `root`"),
        ("root ::= \"a\"\nb ::= \"open", "line 2"),
        ("root ::= (\"a\"", "never closed"),
        ("root ::= [z-a]", "backwards"),
        ("start: absent", "absent"),
        ("start: start", "no text fits"),
        ("start: /a(?=b)/", "look-around"),
        ("%llguidance {\"allow_invalid_utf8\": true}\nstart: \"a\"", "`%llguidance`"),
        ("start: p::0\np::_: p::incr(_) | \"a\"", "`::`"),
        ("start: A\nA: /a*/ & /b*/", "`&`"),
    ] {
        let message = refusal(Format::Grammar(grammar.into()));
        assert!(message.contains(cause), "{grammar}: {message}");
    }
}
