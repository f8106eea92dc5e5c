//! Flags over the environment over a file over `config/default.toml`.
//!
//! Each setting is declared once, as a flag. The files only supply those flags' default values, so every layer goes
//! through the same parser and gets the same errors.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgMatches, Command, Parser, error::ContextKind, parser::ValueSource};
use toml::{Table, Value};

use crate::{
    model_tables::{ModelSettings, ModelTables, Values, with_default},
    settings,
    text_file::read_text,
};

const DEFAULTS: &str = include_str!("../../../config/default.toml");
/// These run several models. For any other command, the default model's table is one more layer under the flags.
const READ_TABLES: [&str; 2] = ["serve", "inspect"];
const PLAIN_MODEL: &str = "plain_model";

/// Exits, as clap does, if the arguments are wrong or ask for help.
pub fn parse<T: Parser>() -> Result<(T, ModelTables)> {
    let mut values = as_values(&DEFAULTS.parse()?)?;
    let first_look = command::<T>(&values).ignore_errors(true).try_get_matches();
    let file =
        first_look.ok().and_then(|matches| matches.subcommand()?.1.try_get_one::<PathBuf>("config").ok()?.cloned());
    let mut models = ModelTables::default();
    if let Some(file) = file {
        let (mut top_level, tables) =
            read(&file).with_context(|| format!("cannot use the config file {}", file.display()))?;
        models.has_model = top_level.contains_key("model");
        if let Some(first) = tables.first() {
            top_level.entry("model").or_insert_with(|| first["model"].clone());
        }
        models.tables = tables.iter().map(as_values).collect::<Result<_>>()?;
        values.extend(as_values(&top_level)?);
    }
    let matches =
        command::<T>(&values).try_get_matches().or_else(|error| blame_variable(&error).map(|()| error.exit()))?;
    let Some((name, given)) =
        matches.subcommand().filter(|(_, given)| given.try_contains_id("model").is_ok_and(|has| has))
    else {
        return Ok((T::from_arg_matches(&matches)?, models));
    };
    models.top_level = values.clone();
    note_given(given, &mut models);

    let mut model = models.top_level["model"].clone();
    if let Some(index) = models.default_table().filter(|_| !READ_TABLES.contains(&name)) {
        values.extend(models.tables[index].clone());
        model.clone_from(&values["model"]);
    }
    // `--model` may have given a table's name, or have been overridden by the plain argument.
    let model = model.last().context("`model` is empty")?.to_string_lossy().into_owned();
    let chosen = |flag: Arg| flag.value_parser(move |_: &str| anyhow::Ok(model.clone()));
    let command = command::<T>(&values).mut_subcommand(name, |command| command.mut_arg("model", chosen));
    Ok((T::from_arg_matches(&command.get_matches())?, models))
}

/// Adds the flags and variables to the top level.
fn note_given(given: &ArgMatches, models: &mut ModelTables) {
    let keys = keys();
    let raw = |key: &str| given.get_raw(key).into_iter().flatten().map(Into::into).collect();
    for key in given.ids().map(|id| id.as_str()).filter(|key| keys.contains(*key)) {
        models.top_level.insert(key.into(), raw(key));
    }
    models.has_model |= given.value_source("model") != Some(ValueSource::DefaultValue);
    if given.ids().any(|id| id == PLAIN_MODEL) {
        models.top_level.insert("model".into(), raw(PLAIN_MODEL));
        models.has_model = true;
    }
}

/// Clap names only the flag, though the value that it refuses may be a variable's.
fn blame_variable(error: &clap::Error) -> Result<()> {
    let refused = error.get(ContextKind::InvalidValue).map(ToString::to_string);
    let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let name = flag.trim_start_matches('-').split([' ', '[']).next().unwrap_or_default();
    let variable = variable(&name.replace('-', "_"));
    ensure!(refused.is_none() || std::env::var(&variable).ok() != refused, "{variable}: {}", summary(error));
    Ok(())
}

/// On one line, without the usage.
fn summary(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines: Vec<_> =
        text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    lines.join(" ")
}

fn variable(key: &str) -> String {
    format!("TAILRACE_{}", key.to_uppercase())
}

fn keys() -> BTreeSet<String> {
    settings::all().get_arguments().map(|flag| flag.get_id().to_string()).collect()
}

/// The key that an unknown one is likely a misspelling of.
fn nearest_key(unknown: &str) -> Option<String> {
    const SIMILAR: f64 = 0.6;
    let unknown = unknown.to_lowercase();
    let scored = keys().into_iter().map(|key| (strsim::normalized_damerau_levenshtein(&unknown, &key), key));
    let (similarity, key) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (similarity >= SIMILAR && (key != "config" || unknown != key)).then_some(key)
}

/// A warning and not an error: scripts and orchestrators set variables with this prefix for their own ends.
pub fn warn_of_misspelt_variables() {
    let known: Vec<_> = keys().iter().map(|key| key.to_uppercase()).collect();
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let unknown = name.strip_prefix("TAILRACE_").filter(|key| !known.iter().any(|known| known == key));
        if let Some(nearest) = unknown.and_then(nearest_key) {
            tracing::warn!("{name} is not a setting; did you mean TAILRACE_{}?", nearest.to_uppercase());
        }
    }
}

fn command<T: Parser>(values: &Values) -> Command {
    let keys = keys();
    let layered = |flag: Arg| {
        let key = flag.get_id().to_string();
        if !keys.contains(&key) {
            return flag;
        }
        let flag = with_default(flag, values);
        // Compose files and units pass an empty variable to mean none. An empty key is more likely a lost secret.
        let is_blank =
            std::env::var_os(variable(&key)).is_some_and(|value| value.is_empty()) && !key.starts_with("api_key");
        if is_blank { flag } else { flag.env(variable(&key)).hide_env_values(true) }
    };
    T::command().mut_subcommands(|command| with_plain_model(command.mut_args(layered).args_override_self(true)))
}

/// A command that has `--model`, and no plain argument of its own, takes the model as one.
fn with_plain_model(command: Command) -> Command {
    let has_room = command.get_positionals().next().is_none();
    if !(has_room && command.get_arguments().any(|flag| flag.get_id() == "model")) {
        return command;
    }
    command.arg(Arg::new(PLAIN_MODEL).value_name("MODEL").help("The same as --model").help_heading(None::<&str>))
}

/// The file's top level, and its `[[models]]` tables.
fn read(file: &Path) -> Result<(Table, Vec<Table>)> {
    let mut top_level = with_underscores(read_text(file)?.parse()?);
    let tables = top_level.remove("models").map(Value::try_into::<Vec<Table>>).transpose().ok();
    let tables = tables
        .context("`models` must be tables that each start with [[models]]; for a list of names, use `add_model`")?;
    check(&top_level)?;
    let numbered = |(table, number)| model_table(table).with_context(|| format!("in [[models]] table {number}"));
    Ok((top_level, tables.into_iter().flatten().zip(1..).map(numbered).collect::<Result<_>>()?))
}

fn model_table(table: Table) -> Result<Table> {
    let mut table = with_underscores(table);
    if let Some(name) = table.remove("name") {
        ensure!(name.as_str().is_some_and(|name| !name.trim().is_empty()), "`name` must be some text");
        let twin = table.insert("served_model_name".into(), name);
        ensure!(twin.is_none(), "`name` and `served_model_name` are the same setting; keep one");
    }
    // Every key after a table's header is in that table, which surprises people.
    let keys = keys();
    if let Some(key) = table.keys().find(|key| keys.contains(*key) && !ModelSettings::is_key_of_table(key)) {
        bail!("`{key}` is for the whole server; put it above the first [[models]]");
    }
    check(&table)?;
    let has_model = table.get("model").and_then(Value::as_str).is_some_and(|model| !model.trim().is_empty());
    ensure!(has_model, "it needs `model`: a Hugging Face id, a folder or a .gguf file");
    Ok(table)
}

fn with_underscores(table: Table) -> Table {
    table.into_iter().map(|(key, value)| (key.replace('-', "_"), value)).collect()
}

/// Has each setting checked by its flag's parser.
fn check(table: &Table) -> Result<()> {
    for (key, value) in table {
        let all = settings::all();
        let Some(flag) = all.get_arguments().find(|flag| flag.get_id() == key.as_str() && key != "config") else {
            match nearest_key(key).filter(|_| !value.is_table()) {
                Some(nearest) => bail!("`{key}` is not a setting; did you mean `{nearest}`?"),
                None => bail!(
                    "`{key}` is not a setting; the keys are the flags of `tailrace serve --help`, at the top level"
                ),
            }
        };
        let alone = Command::new("tailrace").no_binary_name(true).arg(flag.clone());
        let texts = as_arguments(value).with_context(|| format!("`{key}`"))?;
        let arguments = texts.iter().map(|text| format!("--{}={text}", key.replace('_', "-")));
        if let Err(error) = alone.try_get_matches_from(arguments) {
            bail!("`{key}`: {}", summary(&error));
        }
    }
    Ok(())
}

fn as_values(table: &Table) -> Result<Values> {
    let texts = |value| anyhow::Ok(as_arguments(value)?.into_iter().map(Into::into).collect());
    table.iter().map(|(key, value)| Ok((key.clone(), texts(value)?))).collect()
}

fn as_arguments(value: &Value) -> Result<Vec<String>> {
    Ok(match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().map(as_arguments).collect::<Result<Vec<_>>>()?.concat(),
        Value::Table(_) => bail!("a setting cannot be a table; only [[models]] starts one"),
        scalar => vec![scalar.to_string()],
    })
}
