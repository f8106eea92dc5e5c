//! Which failures of the hub are tried again, and after how long.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use indicatif::ProgressBar;

/// The pauses before each try that follows one without progress.
pub const PAUSES: &[Duration] =
    &[Duration::from_millis(100), Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(10)];
/// Twice the hub's window for rate limits. Whoever is asked to wait longer would rather be told.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// A failure that trying again may cure.
#[derive(Debug, Default, thiserror::Error)]
#[error("the connection to the hub failed")]
pub struct Interrupted {
    /// How long the hub asked us to stay away.
    pub wait: Duration,
}

/// The tries that are left.
pub struct Retries<'a> {
    pub pauses: &'static [Duration],
    /// A progress bar that warnings must not tear.
    pub bar: &'a ProgressBar,
}

impl Retries<'_> {
    /// Sleeps until the next try, or gives the error back if there should be none.
    pub fn pause(&mut self, subject: &str, error: anyhow::Error) -> Result<()> {
        let (Some(&Interrupted { wait }), Some(&pause)) = (error.downcast_ref(), self.pauses.split_off_first()) else {
            return Err(error);
        };
        let pause = pause.max(wait);
        let length = humantime::format_duration(pause);
        if pause > LONGEST_WAIT {
            return Err(error.context(format!("try again in {length}")));
        }
        self.bar.suspend(|| tracing::warn!("{subject}: {error:#}; trying again in {length}"));
        std::thread::sleep(pause);
        Ok(())
    }
}

/// From the values of `Retry-After`, which is seconds or a date, and of `RateLimit`, as in `"api";r=0;t=55`.
pub fn requested_wait(retry_after: &str, rate_limit: &str, now: SystemTime) -> Duration {
    let until_date = || Some(httpdate::parse_http_date(retry_after).ok()?.duration_since(now).ok()?.as_secs() + 1);
    let until_reset = |quota: &str| {
        let parameter = |key| quota.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok());
        // Every reply has this header, so it matters only once nothing remains. Its seconds are rounded down.
        (parameter("r=")? == 0).then_some(parameter("t=")?.saturating_add(1))
    };
    let seconds = retry_after.parse().ok().or_else(until_date);
    Duration::from_secs(seconds.or_else(|| rate_limit.split(',').filter_map(until_reset).max()).unwrap_or(0))
}

#[test]
fn the_wait_comes_from_either_header() {
    let now = SystemTime::UNIX_EPOCH + Duration::from_millis(500);
    for (retry_after, rate_limit, seconds) in [
        ("7", "", 7),
        ("Thu, 01 Jan 1970 00:02:00 GMT", "", 120),
        ("Thu, 01 Jan 1970 00:00:00 GMT", "", 0),
        ("", r#""api";r=0;t=55"#, 56),
        ("", r#""api";r=3;t=55"#, 0),
        ("", r#""day";r=9;t=8000, "api"; t=4; r=0"#, 5),
        ("7", r#""api";r=0;t=55"#, 7),
        ("soon", "r=0;t=-1", 0),
    ] {
        assert_eq!(requested_wait(retry_after, rate_limit, now).as_secs(), seconds, "{retry_after} {rate_limit}");
    }
}
