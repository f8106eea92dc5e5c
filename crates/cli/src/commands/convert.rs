//! `tailrace convert`.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use tailrace_mlx::device::Device;
use tailrace_models::{Checkpoint, Export, LoadOptions, dry_run, encoder_task, export};
use tailrace_ops::{Form, Ops};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    hub,
    settings::{LogArgs, bits},
};

/// Of the files beside the weights that go with them: tokenizers, templates, processors and licences.
const COPIED_ENDINGS: [&str; 6] = [".json", ".jinja", ".txt", ".model", ".tiktoken", "LICENSE"];
const TEMPLATES: &str = "additional_chat_templates";

#[derive(Args)]
pub struct Convert {
    /// A Hugging Face id, optionally with @revision; its URL; or a folder
    #[arg(value_name = "MODEL")]
    source: String,
    /// Where to save the copy. It must not exist yet
    #[arg(value_name = "FOLDER")]
    output: PathBuf,
    /// Bits for each weight
    #[arg(long, value_name = "4|8", value_parser = bits, default_value = "4")]
    quantize: usize,
    #[command(flatten)]
    logging: LogArgs,
}

impl Convert {
    pub fn run(self) -> Result<()> {
        self.logging.start();
        let output = std::path::absolute(&self.output)?;
        let (Some(parent), Some(name), Err(_)) = (output.parent(), output.file_name(), output.symlink_metadata())
        else {
            bail!("{} exists already; name a new folder, since nothing is overwritten", self.output.display());
        };
        let failure = || format!("cannot convert {}", self.source);
        // From the headers, so that a model that cannot be converted is not downloaded first.
        self.plan(&hub::describe(&self.source)?).with_context(failure)?;
        let source = hub::resolve(&self.source)?;
        let export = self.plan(&Checkpoint::open(&source)?).with_context(failure)?;

        let staging = parent.join(format!(".{}.converting-{:08x}", name.display(), fastrand::u32(..)));
        remove_on_signal(staging.clone())?;
        let saved = fs::create_dir_all(&staging)
            .map_err(Into::into)
            .and_then(|()| save(&export, &source, &staging))
            .and_then(|()| Ok(fs::rename(&staging, &output)?));
        if saved.is_err() {
            let _ = fs::remove_dir_all(&staging);
        }
        saved.with_context(|| format!("cannot save {}", output.display()))?;
        tracing::info!("saved {} of weights in {} bits", ByteSize(export.bytes() as u64), self.quantize);
        println!("{}", output.display());
        Ok(())
    }

    fn plan(&self, checkpoint: &Checkpoint) -> Result<Export> {
        ensure!(
            encoder_task(checkpoint)?.is_none(),
            "it embeds or reranks, and only models that generate are converted; serve it with --quantize"
        );
        export(checkpoint, &host_ops(checkpoint)?, self.quantize)
    }
}

fn host_ops(checkpoint: &Checkpoint) -> Result<Ops> {
    Ok(tailrace_mlx::catch(|| Ops::new(Device::Cpu, Form::Portable, checkpoint.dtype(), 1))?)
}

fn save(export: &Export, source: &Path, folder: &Path) -> Result<()> {
    copy_small_files(source, folder)?;
    if source.join(TEMPLATES).is_dir() {
        fs::create_dir(folder.join(TEMPLATES))?;
        copy_small_files(&source.join(TEMPLATES), &folder.join(TEMPLATES))?;
    }
    let style = ProgressStyle::with_template("quantising {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = ProgressBar::new(export.bytes() as u64).with_style(style);
    export.write(folder, &|bytes| bar.inc(bytes as u64))?;
    bar.finish_and_clear();

    let copy = Checkpoint::open(folder)?;
    let unused = dry_run(&copy, &host_ops(&copy)?, &LoadOptions::default())?.footprint.unexplained;
    ensure!(unused.is_empty(), "the copy would not use its tensors {unused:?}");
    // A crash after the rename must not leave files that were never written out.
    fs::read_dir(folder)?.try_for_each(|entry| Ok(File::open(entry?.path())?.sync_all()?))
}

fn copy_small_files(source: &Path, folder: &Path) -> Result<()> {
    for entry in fs::read_dir(source)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let describes_weights = name.ends_with(".index.json") || name.contains("quant") || name == "config.json";
        if path.is_file() && COPIED_ENDINGS.iter().any(|end| name.ends_with(end)) && !describes_weights {
            // Not `fs::copy`, which would keep the cache's read-only mode.
            fs::write(folder.join(&*name), fs::read(&path)?).with_context(|| format!("cannot copy {name}"))?;
        }
    }
    Ok(())
}

/// So that Ctrl-C leaves nothing behind.
fn remove_on_signal(folder: PathBuf) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
    let [interrupt, terminate] = runtime.block_on(async { kinds.map(signal) });
    let mut interrupt = interrupt?;
    let mut terminate = terminate?;
    std::thread::spawn(move || {
        let status = runtime.block_on(async {
            tokio::select! {
                _ = interrupt.recv() => 130,
                _ = terminate.recv() => 143,
            }
        });
        // Renamed first, so that the writer can neither add a file nor publish what is left.
        let doomed = folder.with_added_extension("interrupted");
        let _ = fs::rename(&folder, &doomed).and_then(|()| fs::remove_dir_all(&doomed));
        std::process::exit(status);
    });
    Ok(())
}
