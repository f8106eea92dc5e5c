//! One name for a matrix, however transformers, mlx-lm or a GGUF file spells it.

/// What wrappers and converters put before the text model.
const PREFIXES: [&str; 4] = ["model", "language_model", "text_model", "backbone"];
/// Parts of the names of modules that only see images.
const VISION: [&str; 4] = ["vision", "visual", "multi_modal_projector", "connector"];

/// The rows that a module has of a matrix. Gate and up projections count as the halves of one, since some layouts
/// fuse them and others do not.
#[derive(Debug, Clone)]
pub(super) struct Place {
    pub matrix: String,
    /// It is share `index` of `count` equal ones.
    pub index: usize,
    pub count: usize,
}

impl Place {
    pub fn of(module: &str) -> Self {
        let mut place = Self { matrix: String::new(), index: 0, count: 1 };
        let parts = module.split('.').skip_while(|part| PREFIXES.contains(part)).map(|part| match part {
            "block_sparse_moe" | "feed_forward" | "shared_mlp" => "mlp",
            "gate_proj" | "w1" | "up_proj" | "w3" => {
                place.index = usize::from(matches!(part, "up_proj" | "w3"));
                place.count = 2;
                "gate_up_proj"
            }
            "input_linear" => "gate_up_proj",
            "output_linear" | "w2" => "down_proj",
            _ => part,
        });
        place.matrix = parts.collect::<Vec<_>>().join(".");
        place
    }

    pub fn is_vision(&self) -> bool {
        VISION.iter().any(|part| self.matrix.contains(part))
    }

    /// Audio towers, and draft heads that are not loaded: no reply depends on them.
    pub fn is_never_needed(&self) -> bool {
        self.matrix.contains("audio") || self.matrix.starts_with("mtp.")
    }

    /// Why a module that no matmul took cannot be adapted.
    pub fn refusal(&self) -> &'static str {
        let has = |parts: &[&str]| self.matrix.split('.').any(|part| parts.contains(&part));
        if self.is_vision() {
            "the vision tower cannot be adapted; pass --text-only, or merge the adapter into its model"
        } else if has(&["embed_tokens", "word_embeddings", "embeddings"]) {
            "the embeddings cannot be adapted; merge the adapter into its model"
        } else if has(&["kv_b_proj", "embed_q", "unembed_out"]) {
            "latent attention's head maps cannot be adapted; merge the adapter into its model"
        } else {
            "the model has no linear layer of that name; was the adapter trained on another model?"
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Projection {
    GateUp,
    Gate,
    Up,
    Down,
}

/// Where a module is among the routed experts. A layer has one block of them at most.
pub(super) struct ExpertPlace {
    pub layer: usize,
    /// `None` for a stack of them all.
    pub expert: Option<usize>,
    /// `None` where PEFT names only the block.
    pub projection: Option<Projection>,
}

impl ExpertPlace {
    pub fn of(module: &str) -> Option<Self> {
        let mut parts = module.split('.').skip_while(|part| !["experts", "switch_mlp"].contains(part));
        parts.next()?;
        let expert = parts.clone().next().and_then(|part| part.parse().ok());
        Some(Self { layer: Self::layer_of(module)?, expert, projection: parts.last().and_then(Projection::named) })
    }

    pub fn layer_of(path: &str) -> Option<usize> {
        Place::of(path).matrix.strip_prefix("layers.")?.split('.').next()?.parse().ok()
    }
}

impl Projection {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "gate_up_proj" => Some(Self::GateUp),
            "gate_proj" | "w1" => Some(Self::Gate),
            "up_proj" | "w3" | "fc1" => Some(Self::Up),
            "down_proj" | "w2" | "fc2" => Some(Self::Down),
            _ => None,
        }
    }
}
