//! Times the work around a request: `cargo bench -p tailrace-prompt -- CHECKPOINT_FOLDER`.

use std::{error::Error, io::Cursor, time::Instant};

use serde_json::json;
use tailrace_prompt::{Chat, Detail, Format, Image, Limit, Message, Options, Part, Processor, Role, Rules};
use tailrace_types::Constraint;

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    println!("{:>10.3} ms  {what}", start.elapsed().as_secs_f64() * 1e3);
    result
}

fn main() -> Result<(), Box<dyn Error>> {
    let Some(folder) = std::env::args().skip(1).find(|argument| !argument.starts_with('-')) else {
        println!("name a checkpoint's folder to run this benchmark");
        return Ok(());
    };
    let processor = timed("load", || Processor::load(folder.as_ref(), &Options::default()))?;

    let sentence = "The quick brown fox jumps over the lazy dog, and then it rests. ";
    let roles = [Role::User, Role::Assistant].into_iter().cycle().take(41);
    let chat =
        Chat { messages: roles.map(|role| Message::text(role, sentence.repeat(6))).collect(), ..Chat::default() };
    let prepared = timed("prepare a chat of 41 messages", || processor.prepare(&chat, Limit::default()))?;
    println!("{:>10} tokens in it", prepared.prompt.tokens.len());

    if processor.takes_images() {
        let mut file = Cursor::new(Vec::new());
        let photo = image::RgbImage::from_fn(1024, 768, |x, y| image::Rgb([x as u8, y as u8, (x ^ y) as u8]));
        photo.write_to(&mut file, image::ImageFormat::Jpeg)?;
        let content = vec![Part::Image(Image { bytes: file.into_inner().into(), detail: Detail::High })];
        let chat = Chat { messages: vec![Message { content, ..Message::default() }], ..Chat::default() };
        timed("prepare a 1024x768 JPEG", || processor.prepare(&chat, Limit::default()))?;
    }

    let item =
        json!({"properties": {"id": {"type": "integer"}, "note": {"type": "string"}}, "required": ["id", "note"]});
    let rules = Rules {
        format: Format::JsonSchema { schema: json!({"type": "array", "items": item}), strict: true },
        ..Rules::default()
    };
    timed("index the vocabulary and compile a schema", || processor.constraint(&prepared.reply, &rules))?;
    let constraint =
        timed("compile it again", || processor.constraint(&prepared.reply, &rules))?.ok_or("no constraint")?;
    let mut constraint = timed("clone the constraint", || constraint.clone());
    let answer: serde_json::Value = (0..50).map(|id| json!({"id": id, "note": sentence})).collect();
    let tokens = processor.encode(&answer.to_string(), false, None)?;
    let what = format!("mask and accept {} tokens", tokens.len());
    timed(&what, || tokens.iter().try_for_each(|&token| constraint.allowed().and_then(|_| constraint.accept(token))))?;
    let mut parser = processor.chat_parser(&prepared.reply, &rules, &Default::default());
    timed("read them", || tokens.iter().map(|&token| parser.push(token).len()).sum::<usize>());
    Ok(())
}
