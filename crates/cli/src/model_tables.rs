//! The server's models and the settings of each: `--model`, `--add-model` and the config file's `[[models]]` tables.

use std::{collections::BTreeMap, ffi::OsString};

use anyhow::{Result, bail};
use clap::{Arg, Args, Command, FromArgMatches};

use crate::{
    hub,
    settings::{ModelArgs, PromptArgs, SeveralArgs},
};

/// The values of each setting that has any, as they would follow its flag.
pub type Values = BTreeMap<String, Vec<OsString>>;

/// Settings that describe one checkpoint, so that other models do not take them from the top level.
const NOT_INHERITED: &[&str] =
    &["served_model_name", "task", "chat_template", "tool_format", "expert_slots", "draft_model", "lora"];
/// Settings that a table cannot have, though they stand among a model's in `--help`.
const WHOLE_SERVER: &[&str] = &["config", "add_model", "device", "threads", "stall_timeout"];

pub fn with_default(flag: Arg, values: &Values) -> Arg {
    match values.get(flag.get_id().as_str()) {
        Some(values) if !values.is_empty() => flag.required(false).default_values(values.clone()),
        _ => flag,
    }
}

#[derive(Args, Clone)]
pub struct ModelSettings {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub prompts: PromptArgs,
    #[command(flatten)]
    pub several: SeveralArgs,
}

impl ModelSettings {
    fn flags() -> Command {
        Self::augment_args(Command::new("tailrace")).no_binary_name(true)
    }

    pub fn is_key_of_table(key: &str) -> bool {
        !WHOLE_SERVER.contains(&key) && Self::flags().get_arguments().any(|flag| flag.get_id() == key)
    }

    fn parse(values: &Values) -> Result<Self> {
        let command = Self::flags().mut_args(|flag| with_default(flag, values));
        Ok(Self::from_arg_matches(&command.try_get_matches_from(Vec::<OsString>::new())?)?)
    }

    pub fn name(&self) -> String {
        self.prompts.name_for(&self.model)
    }
}

#[derive(Default)]
pub struct ModelTables {
    /// From every layer.
    pub top_level: Values,
    pub tables: Vec<Values>,
    /// False if no layer names a model, and the first table's is the default.
    pub has_model: bool,
}

impl ModelTables {
    /// Where the default model's table is, if it has one.
    pub fn default_table(&self) -> Option<usize> {
        self.tables.iter().position(|table| !self.has_model || name_of(table) == self.top_level.get("model"))
    }

    /// The default comes first. With several, a model's `memory_limit` is its table's alone.
    pub fn models(&self) -> Result<Vec<ModelSettings>> {
        let default = &self.top_level["model"];
        let mut tables = self.tables.clone();
        let first = self.default_table().map(|index| tables.remove(index)).unwrap_or_default();
        tables.insert(0, first);
        let added = self.top_level.get("add_model").into_iter().flatten().map(|added| added.to_string_lossy());
        for added in added.filter(|added| !added.trim().is_empty()).map(|added| vec![added.trim().into()]) {
            // Naming a model twice does no harm, as long as that gives it no other settings.
            let is_it =
                |table: &Values| *table.get("model").unwrap_or(default) == added || name_of(table) == Some(&added);
            if !tables.iter().any(is_it) {
                tables.push(Values::from([("model".into(), added)]));
            }
        }

        let has_several = tables.len() > 1;
        let mut models: Vec<ModelSettings> = Vec::new();
        for table in tables {
            let mut values = self.top_level.clone();
            values.retain(|key, _| models.is_empty() || !NOT_INHERITED.contains(&key.as_str()));
            values.retain(|key, _| !has_several || key != "memory_limit");
            values.extend(table);
            let model = ModelSettings::parse(&values)?;
            let name = model.name();
            if models.iter().any(|other| other.name() == name) {
                bail!("two models are named {name}; give each its own `name` in a [[models]] table");
            }
            models.push(model);
        }
        let mut names: Vec<String> = models.iter().map(ModelSettings::name).collect();
        for name in models.iter().flat_map(|model| &model.model.lora).map(|adapter| &adapter.name) {
            if names.contains(name) {
                bail!("an adapter is named {name}, as a model or another adapter is; give it another name in --lora");
            }
            names.push(name.clone());
        }
        Ok(models)
    }
}

fn name_of(table: &Values) -> Option<&Vec<OsString>> {
    table.get("served_model_name").filter(|name| !name.is_empty()).or(table.get("model"))
}

impl PromptArgs {
    pub fn name_for(&self, model: &ModelArgs) -> String {
        self.served_model_name.clone().unwrap_or_else(|| hub::without_url(&model.model))
    }
}
