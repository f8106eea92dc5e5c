//! Downloading files into the cache: resumed, retried and checked.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Seek, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;

use super::{
    cache::Cache,
    environment,
    remote::{Entry, Remote},
};

const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Gets those of `names` that the snapshot lacks.
pub fn download(remote: &Remote, cache: &Cache, names: &[impl AsRef<str>]) -> Result<()> {
    let mut entries = names.iter().map(|name| remote.entry(name.as_ref())).collect::<Result<Vec<_>>>()?;
    entries.retain(|entry| !cache.holds(&remote.commit, entry));
    let mut progress = Progress::new(entries.iter().map(|entry| entry.size).sum())?;
    for entry in entries {
        let added = cache.add(&remote.commit, entry, |file| complete(remote, entry, file, &mut progress));
        added.with_context(|| format!("cannot download {}", entry.path))?;
        progress.earlier_files += entry.size;
    }
    Ok(())
}

fn complete(remote: &Remote, entry: &Entry, file: &mut File, progress: &mut Progress) -> Result<()> {
    let kept = file.metadata()?.len();
    progress.begin(entry, kept);
    // Bytes kept from an earlier run may be the ones at fault, so they earn a second try from the start.
    for _ in 0..=u8::from(kept > 0) {
        append_rest(remote, entry, file, progress)?;
        if hash(entry, file)? == entry.hash() {
            return Ok(());
        }
        file.set_len(0)?;
    }
    bail!("what arrived does not match its checksum, and was thrown away; try again, and check any proxy or mirror")
}

fn append_rest(remote: &Remote, entry: &Entry, file: &mut File, progress: &mut Progress) -> Result<()> {
    let mut held = file.metadata()?.len();
    remote.read(entry, held..entry.size, &progress.bar.clone(), |bytes| {
        file.write_all(bytes).context("cannot write to the cache (HF_HUB_CACHE moves it)")?;
        held += bytes.len() as u64;
        progress.show(held);
        Ok(())
    })
}

fn hash(entry: &Entry, file: &mut File) -> io::Result<String> {
    let mut hash = digest::Context::new(&digest::SHA256);
    if !entry.is_large() {
        hash = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
        hash.update(format!("blob {}\0", entry.size).as_bytes());
    }
    let mut buffer = vec![0; 1 << 20];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A bar on a terminal, and log lines elsewhere.
struct Progress {
    bar: ProgressBar,
    total: u64,
    earlier_files: u64,
    logged: Instant,
}

impl Progress {
    fn new(total: u64) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let is_seen = io::stderr().is_terminal() && !environment::hides_progress();
        let bar = if is_seen { ProgressBar::new(total) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, total, earlier_files: 0, logged: Instant::now() })
    }

    fn begin(&mut self, entry: &Entry, kept: u64) {
        if entry.is_large() {
            let resumed = if kept > 0 { format!(", resuming at {}", ByteSize(kept)) } else { String::new() };
            self.bar.suspend(|| tracing::info!("downloading {} ({}{resumed})", entry.path, ByteSize(entry.size)));
        }
        self.bar.set_message(entry.path.clone());
        self.bar.set_position(self.earlier_files + kept);
        self.bar.reset_eta();
    }

    fn show(&mut self, held: u64) {
        let done = self.earlier_files + held;
        self.bar.set_position(done);
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            tracing::info!("downloaded {} of {}", ByteSize(done), ByteSize(self.total));
            self.logged = Instant::now();
        }
    }
}
