//! Judging pairs of runs, and printing a row for each.

use anyhow::{Result, ensure};
use tailrace_mlx::Dtype;
use tailrace_ops::RouterTap;

use super::runs::{Inputs, Run, Scenario};
use crate::settings::ModelArgs;

/// One way to compute the logprobs.
pub type Way<'a> = (&'a ModelArgs, Scenario);

/// A finished run, and how to repeat it.
pub struct Baseline<'a> {
    pub way: Way<'a>,
    pub run: Run,
}

pub struct Table<'a> {
    inputs: &'a Inputs,
    tolerance: f32,
    pub failures: usize,
}

impl<'a> Table<'a> {
    /// Prints the heading.
    pub fn new(inputs: &'a Inputs, dtype: Dtype) -> Self {
        println!("{:<32}{:>12}{:>12}  result", "check", "difference", "allowed");
        Self { inputs, tolerance: if dtype == Dtype::F32 { 0.01 } else { 0.25 }, failures: 0 }
    }

    pub fn compare(&mut self, name: &str, expected: &Baseline<'_>, way: Way<'_>) {
        let judged = self.inputs.run(way.0, way.1, None).and_then(|actual| {
            let [one, other] = [&expected.run, &actual].map(|run| (run.backend.device, run.backend.form));
            let asks_for_two_forms = expected.way.0.runner_settings()?.form != way.0.runner_settings()?.form;
            ensure!(one != other || !asks_for_two_forms, "the tuned ops cannot run here, so both runs were portable");
            let difference = mean_difference(&expected.run, &actual);
            if difference <= self.tolerance {
                return Ok((difference, "ok".into()));
            }
            let may_flip = difference.is_finite() && actual.backend.has_experts && actual.backend.dtype != Dtype::F32;
            Ok((difference, if may_flip { self.judge_with_pinned_routes(expected.way, way)? } else { "FAILED".into() }))
        });
        self.print(name, self.tolerance, judged);
    }

    /// A CUDA graph holds the very kernels that an eager step launches, so nothing excuses a difference.
    pub fn compare_with_eager(&mut self, name: &str, expected: &Baseline<'_>) {
        let eager = self.inputs.run(expected.way.0, expected.way.1, Some(RouterTap::default()));
        let difference = eager.map(|eager| mean_difference(&expected.run, &eager));
        self.print(name, 0.0, difference.map(|it| (it, if it == 0.0 { "ok" } else { "FAILED" }.into())));
    }

    /// Repeats both runs, with the second following the first one's routes wherever only rounding parts them.
    fn judge_with_pinned_routes(&self, first: Way<'_>, second: Way<'_>) -> Result<String> {
        let tap = RouterTap::default();
        let recorded = self.inputs.run(first.0, first.1, Some(tap.clone()))?;
        tap.pin();
        let pinned = self.inputs.run(second.0, second.1, Some(tap.clone()))?;
        Ok(verdict(tap.flips(), mean_difference(&recorded, &pinned), self.tolerance))
    }

    fn print(&mut self, name: &str, tolerance: f32, judged: Result<(f32, String)>) {
        let (difference, result) = judged.unwrap_or_else(|error| (f32::NAN, format!("FAILED: {error:#}")));
        self.failures += usize::from(!result.starts_with("ok"));
        println!("{name:<32}{difference:>12.4}{tolerance:>12.4}  {result}");
    }
}

fn verdict(flips: usize, pinned_difference: f32, tolerance: f32) -> String {
    match flips {
        0 => "FAILED: no route flipped, so suspect a kernel".into(),
        _ if pinned_difference <= tolerance => {
            format!("ok: rounding flipped {flips} of the routes; {pinned_difference:.4} with the same routes")
        }
        _ => format!("FAILED: still {pinned_difference:.4} with the same routes, so suspect a kernel"),
    }
}

fn mean_difference(one: &Run, other: &Run) -> f32 {
    one.logprobs.iter().zip(&other.logprobs).map(|(one, other)| (one - other).abs()).sum::<f32>()
        / one.logprobs.len() as f32
}

#[cfg(test)]
mod tests {
    use super::verdict;

    #[test]
    fn only_flips_that_explain_the_difference_excuse_it() {
        assert_eq!(verdict(2, 0.03, 0.25), "ok: rounding flipped 2 of the routes; 0.0300 with the same routes");
        assert_eq!(verdict(2, 0.4, 0.25), "FAILED: still 0.4000 with the same routes, so suspect a kernel");
        assert!(verdict(2, f32::NAN, 0.25).starts_with("FAILED"));
        assert_eq!(verdict(0, 0.03, 0.25), "FAILED: no route flipped, so suspect a kernel");
    }
}
