//! The hub's HTTP API, for one commit of one model.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    ops::Range,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use reqwest::{StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    http::Http,
    name::{Repository, is_hash, stays_inside},
    retry::{Interrupted, Retries},
};

/// The hub may refuse to send more than 50 GB in one reply, while it sends the same file in ranges.
const LONGEST_RANGE: u64 = 10_000_000_000;
/// Above this, Python's client downloads only through Xet.
const LARGEST_PLAIN_FILE: u64 = 50_000_000_000;

/// A file of the repository.
#[derive(Deserialize)]
pub struct Entry {
    pub path: String,
    #[serde(default)]
    pub size: u64,
    r#type: String,
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl Entry {
    /// The SHA-256 of a large file, or Git's id of a small one.
    pub fn hash(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }

    pub fn is_large(&self) -> bool {
        self.lfs.is_some()
    }
}

pub struct Remote {
    pub commit: String,
    files: BTreeMap<String, Entry>,
    http: Http,
    pauses: &'static [Duration],
}

impl Remote {
    /// Pins the revision, so that a push during the download cannot mix two commits. A request that fails is tried
    /// again after each of `pauses`.
    pub fn connect(repository: &Repository, pauses: &'static [Duration]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let http = Http::new(&repository.id)?;
        let (Revision { sha: commit }, _) =
            list(&http, &http.url(&["api", "models"], ["revision", &repository.revision]), pauses)?;
        ensure!(is_hash(&commit), "the hub gave {commit:?} as the commit");
        let mut page = Some(http.url(&["api", "models"], ["tree", &commit]));
        page.iter_mut().for_each(|url| url.set_query(Some("recursive=true")));
        let mut files = BTreeMap::new();
        while let Some(url) = page {
            let entries: Vec<Entry>;
            (entries, page) = list(&http, &url, pauses)?;
            let entries = entries.into_iter().filter(|entry| entry.r#type == "file" && stays_inside(&entry.path));
            files.extend(entries.map(|entry| (entry.path.clone(), entry)));
        }
        Ok(Self { commit, files, http, pauses })
    }

    pub fn names(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        let entry = self.files.get(name).with_context(|| format!("it has no {name}"))?;
        // The hub hides a gated model's hashes.
        ensure!(is_hash(entry.hash()), "the hub gives no hash for {name}; if the model is gated, set HF_TOKEN");
        Ok(entry)
    }

    pub fn bytes(&self, entry: &Entry, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(entry, range, &ProgressBar::hidden(), |chunk| Ok(bytes.write_all(chunk)?))?;
        Ok(bytes)
    }

    /// Hands `take` each byte of the range once, resuming after an interruption.
    pub fn read(
        &self,
        entry: &Entry,
        mut unread: Range<u64>,
        bar: &ProgressBar,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut retries = Retries { pauses: self.pauses, bar };
        while !unread.is_empty() {
            let start = unread.start;
            let outcome = self.read_once(entry, &mut unread, &mut take);
            if unread.start > start {
                retries.pauses = self.pauses;
            }
            outcome.or_else(|error| retries.pause(&entry.path, error)).map_err(|error| self.advise(entry, error))?;
        }
        Ok(())
    }

    /// Makes one request, and reads no further than the range even if the server ignores it.
    fn read_once(
        &self,
        entry: &Entry,
        unread: &mut Range<u64>,
        take: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let url = self.http.url(&[], ["resolve", &self.commit].into_iter().chain(entry.path.split('/')));
        let asked = unread.start..unread.end.min(unread.start + LONGEST_RANGE);
        let range = (asked != (0..entry.size)).then(|| format!("bytes={}-{}", asked.start, asked.end - 1));
        let mut response = self.http.get(&url, range.as_deref())?;
        let mut coming = if response.status() == StatusCode::PARTIAL_CONTENT { asked } else { 0..unread.end };
        while !coming.is_empty() {
            let ended =
                || anyhow!("it ends at byte {} of {}", coming.start, entry.size).context(Interrupted::default());
            let chunk = self.http.chunk(&mut response)?.ok_or_else(ended)?;
            let chunk = chunk.as_ref();
            let offset = |edge: u64| edge.saturating_sub(coming.start).min(chunk.len() as u64) as usize;
            let wanted = &chunk[offset(unread.start)..offset(coming.end)];
            take(wanted)?;
            unread.start += wanted.len() as u64;
            coming.start += chunk.len() as u64;
        }
        Ok(())
    }

    fn advise(&self, entry: &Entry, error: anyhow::Error) -> anyhow::Error {
        // An I/O error comes from the cache.
        if entry.size <= LARGEST_PLAIN_FILE || error.is::<io::Error>() {
            return error;
        }
        anyhow!(
            "{error:#}. A file over 50 GB may need the Xet protocol: `hf download {} {} --revision {}` has it, and fills \
             the same cache",
            self.http.id,
            entry.path,
            self.commit
        )
    }
}

fn list<T: DeserializeOwned>(http: &Http, url: &Url, pauses: &'static [Duration]) -> Result<(T, Option<Url>)> {
    let mut retries = Retries { pauses, bar: &ProgressBar::hidden() };
    loop {
        match http.json(url) {
            Ok(page) => return Ok(page),
            Err(error) => retries.pause(&http.id, error)?,
        }
    }
}
