//! `tailrace check`: computes the same log-probabilities in several ways, which must agree.

mod runs;
mod table;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use runs::{Inputs, Scenario, TRIM_CAP};
use table::{Baseline, Table};
use tailrace_mlx::device::Device;
use tailrace_ops::Form;

use crate::{
    hub,
    settings::{DeviceChoice, LogArgs, ModelArgs, OpsChoice, SpeculateChoice},
};

const SMALL_CHUNK: NonZeroUsize = NonZeroUsize::new(7).unwrap();

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    logging: LogArgs,
}

impl Check {
    pub fn run(self) -> Result<()> {
        self.logging.start();
        let folder = hub::resolve(&self.model.model)?;
        self.model.fetch_draft_model(&folder)?;
        let inputs = Inputs::load(folder)?;
        let baseline =
            |model, scenario| anyhow::Ok(Baseline { way: (model, scenario), run: inputs.run(model, scenario, None)? });

        let speculating =
            ModelArgs { prefix_cache_size: Some(0), max_kv_size: None, max_model_len: None, ..self.model.clone() };
        let tested = ModelArgs { speculate: SpeculateChoice::Off, ..speculating.clone() };
        let (rival_name, rival) = match (tested.device()?, tested.ops) {
            (Device::Metal, _) => ("Metal against the CPU", ModelArgs { device: DeviceChoice::Cpu, ..tested.clone() }),
            (_, OpsChoice::Tuned) => {
                ("tuned against portable ops", ModelArgs { ops: OpsChoice::Portable, ..tested.clone() })
            }
            (_, OpsChoice::Portable) => {
                ("portable against tuned ops", ModelArgs { ops: OpsChoice::Tuned, ..tested.clone() })
            }
        };
        let in_chunks = ModelArgs { prefill_chunk_size: Some(SMALL_CHUNK), ..tested.clone() };
        let caching = ModelArgs { prefix_cache_size: Some(usize::MAX), ..tested.clone() };
        let [trimmed, trimmed_rival] =
            [&tested, &rival].map(|model| ModelArgs { max_kv_size: Some(TRIM_CAP), ..model.clone() });

        let alone = baseline(&tested, Scenario::Alone)?;
        let backend = alone.run.backend;
        let mut table = Table::new(&inputs, backend.dtype);
        table.compare("batched against alone", &alone, (&tested, Scenario::Batched));
        table.compare("chunked against whole", &alone, (&in_chunks, Scenario::Alone));
        table.compare("cached against cold", &alone, (&caching, Scenario::Cached));
        table.compare("with drafts against without", &alone, (&speculating, Scenario::Drafted));
        if backend.device == Device::Cuda && backend.form == Form::Tuned {
            table.compare_with_eager("CUDA graph against eager", &alone);
        }
        table.compare(rival_name, &alone, (&rival, Scenario::Alone));
        let trim = baseline(&trimmed, Scenario::Alone)?;
        table.compare("a trim, in the same two ways", &trim, (&trimmed_rival, Scenario::Alone));
        if backend.takes_images {
            // Stock MLX would take minutes over a vision tower on a CPU.
            let second = if backend.device == Device::Cpu { &in_chunks } else { &rival };
            let image = baseline(&tested, Scenario::ImageAgainstAnother)?;
            table.compare("an image, in two ways", &image, (second, Scenario::Image));
        } else {
            println!("{:<56}  skipped: the model takes no images", "an image");
        }
        ensure!(table.failures == 0, "{} of the checks failed", table.failures);
        Ok(())
    }
}
