//! `tailrace serve`.

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use tailrace_engine::Worker;
use tailrace_server::ServerConfig;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{
    catalog::Opener,
    model_tables::{ModelSettings, ModelTables},
    settings::{HttpArgs, LogArgs, ModelArgs, PromptArgs, SeveralArgs},
    start,
    text_file::read_text,
};

// The settings of each model are read through `ModelTables`.
#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    _several: SeveralArgs,
    #[command(flatten)]
    http: HttpArgs,
    #[command(flatten)]
    _prompts: PromptArgs,
    #[command(flatten)]
    logging: LogArgs,
}

impl Serve {
    pub fn run(self, tables: &ModelTables) -> Result<()> {
        self.logging.start_in_background();
        let models = tables.models()?;
        // Each connection takes a file descriptor, and the usual soft limit is 1,024, or 256 on a Mac.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!(%error, "cannot raise the limit on open files");
        }
        let runtime = tokio::runtime::Runtime::new()?;
        let worker = self.model.start_worker();
        let outcome = runtime.block_on(self.serve(worker.clone(), models));
        // A download may still be running, and is not worth waiting for.
        runtime.shutdown_background();
        worker.shutdown();
        outcome
    }

    async fn serve(self, worker: Worker, models: Vec<ModelSettings>) -> Result<()> {
        let Self { model, http, .. } = self;
        let config = ServerConfig {
            api_key: api_key(&http)?,
            cors_origins: http.cors_origins,
            max_body_bytes: http.max_body_size,
            response_store_bytes: http.response_store_size,
            client_timeout: http.client_timeout,
            progress_interval: http.progress_interval,
            drain_timeout: http.drain_timeout,
            backend: start::backend(model.device()?),
        };
        let host = http.host.trim_matches(['[', ']']);
        let port = http.port;
        let listener = TcpListener::bind((host, port)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {host} port {port}; see --host and --port"))?;
        tracing::info!("listening on http://{}", listener.local_addr()?);

        let opener = Opener { worker, progress_interval: http.progress_interval };
        let load = async move {
            let opened = tokio::task::spawn_blocking(move || opener.catalog(model, models)).await;
            opened.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))
        };
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let shutdown = async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            tokio::spawn(async move {
                interrupt.recv().await;
                tracing::warn!("interrupted again: not waiting for running requests");
                std::process::exit(130);
            });
        };
        tailrace_server::serve(listener, config, load, shutdown).await.map_err(|error| anyhow!(error))
    }
}

fn api_key(http: &HttpArgs) -> Result<Option<String>> {
    ensure!(
        http.api_key.is_none() || http.api_key_file.is_none(),
        "both `api_key` and `api_key_file` are set; keep one"
    );
    let key = http.api_key_file.as_deref().map(read_text).transpose()?.or_else(|| http.api_key.clone());
    let key = key.map(|key| key.trim().to_string());
    ensure!(key.as_ref().is_none_or(|key| !key.is_empty()), "the API key is empty; give one, or leave the setting out");
    Ok(key)
}
