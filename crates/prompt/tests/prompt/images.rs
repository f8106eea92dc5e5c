//! Image files, and their places in the prompt.

use std::{io::Cursor, sync::Arc};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use image::{
    DynamicImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, LumaA, Pixel, Rgb, RgbImage, Rgba,
    codecs::{jpeg::JpegEncoder, webp::WebPEncoder},
};
use proptest::prelude::*;
use serde_json::json;
use tailrace_prompt::{
    Chat, Detail, Image, Limit, Message, Part, Processor, PromptError, Role, decode_base64, parse_data_url,
};
use tailrace_types::Prompt;

use crate::support::{TEMPLATE, chat, load, seeded, with_template};

/// Dark on the left and light on the right, with a quarter turn clockwise still to be made.
const HEIC: &[u8] = include_bytes!("../../../../tests/fixtures/files/sideways.heic");

/// Tiles of 8 pixels with 2 features each, over an image 16 pixels long.
fn idefics3() -> Processor {
    load(&[
        ("chat_template.jinja", TEMPLATE.into()),
        ("config.json", json!({"model_type": "idefics3", "vision_config": {}})),
        ("processor_config.json", json!({"image_seq_len": 2})),
        ("preprocessor_config.json", json!({"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}})),
    ])
}

fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn png(width: u32, height: u32, colour: [u8; 3]) -> Vec<u8> {
    file(RgbImage::from_pixel(width, height, Rgb(colour)), ImageFormat::Png)
}

fn part(bytes: &[u8], detail: Detail) -> Part {
    Part::Image(Image { bytes: bytes.into(), detail })
}

fn show(processor: &Processor, bytes: &[u8], detail: Detail) -> Result<Prompt, PromptError> {
    let messages = vec![Message { content: vec![part(bytes, detail)], ..Message::default() }];
    Ok(processor.prepare(&Chat { messages, ..Chat::default() }, Limit::default())?.prompt)
}

#[test]
fn every_kind_of_file_becomes_rgb_on_white() {
    let processor = idefics3();
    let red = || RgbImage::from_pixel(5, 3, Rgb([200, 0, 0]));
    let files = [
        (file(red(), ImageFormat::WebP), [200, 0, 0]),
        (file(red(), ImageFormat::Gif), [200, 0, 0]),
        (file(red(), ImageFormat::Bmp), [200, 0, 0]),
        (file(red(), ImageFormat::Tiff), [200, 0, 0]),
        (file(ImageBuffer::from_pixel(5, 3, Luma([70u8])), ImageFormat::Png), [70; 3]),
        (file(ImageBuffer::from_pixel(5, 3, Luma([70u16 * 257])), ImageFormat::Png), [70; 3]),
        (file(ImageBuffer::from_pixel(5, 3, LumaA([0u8, 0])), ImageFormat::Png), [255; 3]),
        (file(ImageBuffer::from_pixel(5, 3, Rgba([255u8, 0, 100, 51])), ImageFormat::Png), [255, 204, 224]),
        (png(1, 1, [1, 2, 3]), [1, 2, 3]),
        (png(1, 9000, [1, 2, 3]), [1, 2, 3]),
    ];
    for (bytes, colour) in files {
        let tiles = show(&processor, &bytes, Detail::Low).unwrap().tiles;
        assert_eq!(tiles.iter().map(|tile| tile.rgb.to_vec()).collect::<Vec<_>>(), [colour.repeat(64)]);
    }
}

#[test]
fn a_photo_is_turned_upright() {
    let sideways = RgbImage::from_fn(64, 32, |x, _| Rgb([if x < 32 { 0 } else { 255 }; 3]));
    // One tag: orientation 6, a quarter turn clockwise.
    let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let mut jpeg = Vec::new();
    let mut encoder = JpegEncoder::new(&mut jpeg);
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    encoder.encode_image(&sideways).unwrap();
    let mut webp = Vec::new();
    let mut encoder = WebPEncoder::new_lossless(&mut webp);
    encoder.set_exif_metadata([b"Exif\0\0".as_slice(), exif].concat()).unwrap();
    sideways.write_with_encoder(encoder).unwrap();

    let processor = idefics3();
    for bytes in [&jpeg, &webp, HEIC] {
        let prompt = show(&processor, bytes, Detail::High).unwrap();
        assert!(processor.decode(&prompt.tokens, false).unwrap().contains("<row_2_col_1>"));
        let whole = &prompt.tiles[2].rgb;
        assert!(
            whole[..24].iter().all(|&value| value < 9) && whole[168..].iter().all(|&value| value > 246),
            "{whole:?}"
        );
    }
}

#[test]
fn a_transparent_ground_takes_a_shade_that_shows_what_is_drawn() {
    let processor = load(&[
        ("chat_template.jinja", TEMPLATE.into()),
        ("config.json", json!({"model_type": "idefics3", "vision_config": {}})),
        ("preprocessor_config.json", json!({"do_resize": false, "max_image_size": {"longest_edge": 8}})),
    ]);
    for (strokes, ground) in [([0, 0], 255), ([255, 255], 0), ([0, 255], 128), ([150, 150], 255)] {
        let pixel = |x: u32, _| match x {
            2 | 5 => Rgba([strokes[x as usize / 4]; 4]).map_with_alpha(|value| value, |_| 255),
            _ => Rgba([255, 255, 255, 0]),
        };
        let bytes = file(ImageBuffer::from_fn(8, 8, pixel), ImageFormat::Png);
        let row: Vec<_> =
            show(&processor, &bytes, Detail::Low).unwrap().tiles[0].rgb[..24].iter().copied().step_by(3).collect();
        assert_eq!(row, [ground, ground, strokes[0], ground, ground, strokes[1], ground, ground]);
    }
}

#[test]
#[ignore = "slow without optimisation"]
fn a_jpeg_of_108_megapixels_is_read() {
    // A flat picture needs only the end of each block, so that of a small one can be repeated.
    let mut bytes = file(ImageBuffer::from_pixel(32, 8, Luma([128u8])), ImageFormat::Jpeg);
    let find = |marker: u8| bytes.windows(2).position(|pair| pair == [0xff, marker]).unwrap();
    let frame = find(0xc0);
    let four_blocks = find(0xda) + 10..bytes.len() - 2;
    bytes[frame + 5..frame + 9].copy_from_slice(&[9000u16.to_be_bytes(), 12000u16.to_be_bytes()].concat());
    bytes.splice(four_blocks.clone(), bytes[four_blocks].repeat(12000 * 9000 / 256));
    assert_eq!(*show(&idefics3(), &bytes, Detail::Low).unwrap().tiles[0].rgb, [128; 192]);
}

#[test]
fn unusable_images_are_explained() {
    let refusal = |processor: &Processor, bytes: &[u8]| match show(processor, bytes, Detail::High) {
        Err(error @ (PromptError::Image(_) | PromptError::BadImage { .. })) => error.to_string(),
        other => panic!("{other:?}"),
    };
    let mut huge = file(RgbImage::new(1, 1), ImageFormat::Gif);
    huge[6..10].copy_from_slice(&[0x60, 0xea, 0x60, 0xea]);
    let processor = idefics3();
    let small = png(9, 9, [0; 3]);
    assert!(refusal(&processor, &huge).contains("image 1: it is 60000x60000"));
    assert!(refusal(&processor, b"<svg/>").contains("JPEG, PNG"));
    assert!(refusal(&processor, b"\0\0\0\x18ftypavif\0\0\0\0mif1avif").contains("it is an AVIF file"));
    assert!(refusal(&processor, &small[..small.len() - 25]).contains("cannot be decoded"));
    assert!(refusal(&with_template(TEMPLATE), &small).contains("reads only text"));

    let config = ("config.json", json!({"model_type": "qwen3_5", "vision_config": {}}));
    let mut files = vec![("chat_template.jinja", TEMPLATE.into()), config];
    assert!(refusal(&load(&files), &small).contains("preprocessor_config.json"));
    files.push(("preprocessor_config.json", json!({})));
    assert!(refusal(&load(&files), &png(1, 9000, [0; 3])).contains("200 to 1"));
    assert!(refusal(&load(&files), &small).contains("a place to 0 images"));
}

#[test]
fn tiny_files_cannot_resize_to_fill_memory() {
    let processor = load(&[
        ("chat_template.jinja", TEMPLATE.into()),
        ("config.json", json!({"model_type": "idefics3", "vision_config": {}})),
        ("preprocessor_config.json", json!({})),
    ]);
    let messages = vec![Message { content: vec![part(&png(1, 1, [0; 3]), Detail::High); 130], ..Message::default() }];
    let error = processor.prepare(&Chat { messages, ..Chat::default() }, Limit::default()).unwrap_err();
    assert!(error.to_string().contains("send fewer"), "{error}");
}

#[test]
fn images_keep_their_places_and_are_keyed_by_content() {
    let processor = idefics3();
    let red = png(4, 4, [255, 0, 0]);
    let blue = png(4, 4, [0, 0, 255]);
    let mut chat = chat(&[(Role::User, "a"), (Role::Assistant, "b"), (Role::User, "<image>")]);
    chat.messages[0].content.extend([part(&red, Detail::Low), Part::Text("c".into()), part(&blue, Detail::Low)]);
    chat.messages[2].content.push(part(&red, Detail::Low));
    let prompt = processor.prepare(&chat, Limit::default()).unwrap().prompt;

    let image = "<fake_token_around_image><global-img><image><image><fake_token_around_image>";
    let closed = format!(
        "<s><|start|>user\na{image}c{image}<|end|>\n<|start|>assistant\nb<|end|>\n<|start|>user\n<image>{image}<|end|>\n"
    );
    assert_eq!(processor.decode(&prompt.tokens[..*prompt.boundaries.last().unwrap()], false).unwrap(), closed);
    let [first, second, third] = &prompt.tiles[..] else { panic!("{prompt:?}") };
    assert!(first.key == third.key && first.key != second.key && second.rgb[..3] == [0, 0, 255]);
    for tile in &prompt.tiles {
        assert_eq!(processor.decode(&prompt.tokens[tile.slots[0].clone()], false).unwrap(), "<image><image>");
    }

    let limit = Limit { tokens: Some(prompt.tokens.len() - 1), truncate: true, cancelled: None };
    let truncated = processor.prepare(&chat, limit).unwrap();
    assert_eq!(truncated.prompt.tiles.iter().map(|tile| tile.key).collect::<Vec<_>>(), [third.key]);
    assert_eq!(truncated.dropped.tokens, prompt.tokens.len() - truncated.prompt.tokens.len());
}

#[test]
fn base64_is_read_however_it_is_written() {
    for payload in ["+/+/QQ==", "+/+/QQ", "-_-_QQ", "+/+/\r\nQQ==\n", "%2B%2F%2B%2FQQ%3D%3D"] {
        assert_eq!(parse_data_url(&format!("DATA:text/plain;charset=x;base64,{payload}")).unwrap(), b"\xfb\xff\xbfA");
    }
    assert_eq!(parse_data_url("data:,%89PNG").unwrap(), b"\x89PNG");
    assert!(parse_data_url("data:image/png").is_err() && decode_base64("a*b").is_err());
}

#[test]
fn a_file_is_decoded_once_for_each_detail() {
    let processor = idefics3();
    let red = png(4, 4, [255, 0, 0]);
    let [high, low, again] =
        [Detail::High, Detail::Low, Detail::High].map(|detail| show(&processor, &red, detail).unwrap().tiles);
    assert_eq!((high.len(), low.len(), again.len()), (5, 1, 5));
    assert!(high.iter().zip(&again).all(|(a, b)| Arc::ptr_eq(&a.rgb, &b.rgb) && a.slots == b.slots));
}

#[test]
fn any_data_url_gives_its_bytes_or_an_error() {
    proptest!(seeded(300), |(bytes: Vec<u8>, width in 1..80usize, junk in "(data:|base64|[,;=%2Fé🙂 \0]){0,12}")| {
        for payload in [BASE64_STANDARD.encode(&bytes), BASE64_URL_SAFE_NO_PAD.encode(&bytes)] {
            let lines: Vec<_> = payload.as_bytes().chunks(width).map(String::from_utf8_lossy).collect();
            prop_assert_eq!(&parse_data_url(&format!("data:;base64,{}", lines.join("\r\n"))).unwrap(), &bytes);
        }
        for url in [format!("data:{junk}"), format!("data:;base64,{junk}"), junk] {
            prop_assert!(matches!(parse_data_url(&url), Ok(_) | Err(PromptError::Image(_))));
        }
    });
}

#[test]
fn a_damaged_file_gives_whole_tiles_or_an_error() {
    let processor = idefics3();
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Tiff, WebP};
    let picture = RgbImage::from_fn(5, 3, |x, y| Rgb([x as u8 * 50, y as u8 * 90, 7]));
    let files = [Png, Jpeg, Gif, WebP, Bmp, Tiff].map(|format| file(picture.clone(), format));
    for sound in files.into_iter().chain([HEIC.to_vec()]) {
        proptest!(seeded(60), |(at in 0..sound.len(), byte: u8, cut: bool)| {
            let mut bytes = sound[..if cut { at + 1 } else { sound.len() }].to_vec();
            bytes[at] = byte;
            match show(&processor, &bytes, Detail::High) {
                Ok(prompt) => prop_assert!(prompt.tiles.iter().all(|tile| tile.rgb.len() == 8 * 8 * 3)),
                Err(error) => prop_assert!(error.to_string().contains("image 1"), "{error}"),
            }
        });
    }
}
