//! Log-probabilities against the references.

use tailrace_mlx::Dtype;
use tailrace_runner::Settings;

use crate::harness::{Running, TOLERANCE, assert_close, assert_top, each_fixture, portable, request, settings};

fn matches_reference(settings: Settings) {
    each_fixture(|fixture| {
        let engine = Running::new(&fixture.folder, settings.clone());
        let reference = &fixture.reference;
        let reply = engine.prompt_logprobs(reference.tokens.clone());
        assert_close(&reply.prompt_logprobs, &reference.logprobs, TOLERANCE, "text");
        assert_top(reply.top(0), &reference.top[&600], TOLERANCE, "text");
        if let Some(image) = &reference.image {
            let reply = engine.prompt_logprobs(image.prompt(&fixture.folder));
            assert_close(&reply.prompt_logprobs, &image.logprobs, TOLERANCE, "image");
            assert_top(reply.top(0), &image.top, TOLERANCE, "image");
        }
        // Decode has kernels of its own. Compare it with prefill, which has just matched the reference.
        let decoded = engine.ask(request(fixture.tokens(90), 6));
        let reread = engine.prompt_logprobs([fixture.tokens(90), decoded.tokens()].concat());
        let chosen: Vec<f32> = (0..6).map(|index| decoded.top(index)[0].1).collect();
        assert_close(&chosen, &reread.prompt_logprobs[89..], TOLERANCE, "decode");
    });
}

#[test]
fn the_tuned_form_matches_the_reference() {
    matches_reference(settings());
}

#[test]
fn the_portable_form_matches_the_reference() {
    matches_reference(portable());
}

/// By the median, since rounding may flip a router on a few tokens.
#[test]
fn sixteen_bits_stay_near_the_reference() {
    for (settings, dtype, count) in
        [(settings(), Dtype::Bf16, 200), (settings(), Dtype::F16, 200), (portable(), Dtype::Bf16, 40)]
    {
        each_fixture(|fixture| {
            let reply = Running::new(&fixture.folder, Settings { dtype: Some(dtype), ..settings.clone() })
                .prompt_logprobs(fixture.tokens(count));
            let errors =
                reply.prompt_logprobs.iter().zip(&fixture.reference.logprobs).map(|(got, wanted)| (got - wanted).abs());
            let mut errors: Vec<f32> = errors.collect();
            errors.sort_by(f32::total_cmp);
            let median = errors[errors.len() / 2];
            assert!(
                median < 0.15 && errors.iter().all(|it| it.is_finite()),
                "{:?} {dtype}: off by {median}",
                settings.form
            );
        });
    }
}
