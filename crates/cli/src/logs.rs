//! Logs, on standard error. If that cannot be written, lines are lost and nothing else is.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError, mpsc},
    thread,
    time::Duration,
};

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::fmt::MakeWriter;

use crate::{
    layers,
    settings::{LogArgs, LogFormat},
};

/// Lines past this many are dropped while nobody reads.
const BUFFERED_LINES: usize = 4096;
/// How long the process waits for its last lines to be read.
const LAST_LINES: Duration = Duration::from_secs(2);

static WRITER: Mutex<Option<WorkerGuard>> = Mutex::new(None);

impl LogArgs {
    /// Writes each line at once, in order with the command's own output.
    pub fn start(&self) {
        self.start_with(io::stderr);
    }

    /// Writes from a thread of its own, so that no request ever waits for the log's reader.
    pub fn start_in_background(&self) {
        let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(io::stderr());
        *WRITER.lock().unwrap_or_else(PoisonError::into_inner) = Some(guard);
        self.start_with(writer);
        // The usual hook writes to standard error itself, and its message may quote a prompt.
        std::panic::set_hook(Box::new(|panic| {
            tracing::error!(at = panic.location().map(ToString::to_string), "a thread panicked");
        }));
    }

    fn start_with(&self, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
        let logs = tracing_subscriber::fmt().with_writer(writer).with_max_level(self.log_level);
        // It reports a failed write with `eprintln!`, which panics.
        let logs = logs.with_target(false).log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
        layers::warn_of_misspelt_variables();
    }
}

/// Writes the lines that are left, and then the error that ends the program.
pub fn finish(error: Option<anyhow::Error>) {
    let (done, finished) = mpsc::channel::<()>();
    thread::spawn(move || {
        let _done = done;
        drop(WRITER.lock().unwrap_or_else(PoisonError::into_inner).take());
        if let Some(error) = error {
            _ = writeln!(io::stderr(), "error: {error:#}");
        }
    });
    _ = finished.recv_timeout(LAST_LINES);
}
