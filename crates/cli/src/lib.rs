//! The command line: settings, the hub, and one file for each command.

mod adapters;
mod catalog;
mod commands;
mod device;
mod encoder;
mod hub;
mod layers;
mod logs;
mod model_tables;
mod settings;
mod speculation;
mod start;
mod survey;
mod terminal;
mod text_file;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tailrace_mlx::device::Device;

/// An OpenAI-compatible inference server on Apple's MLX.
#[derive(Parser)]
#[command(name = "tailrace", arg_required_else_help = true, args_conflicts_with_subcommands = true)]
struct Cli {
    /// Print the version, MLX's version and the device
    // Not clap's own flag, whose text every command would pay for: naming the device wakes the GPU.
    #[arg(long, short = 'V')]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models over HTTP
    Serve(commands::Serve),
    /// Talk to a model in the terminal
    Chat(commands::Chat),
    /// Answer one prompt, with optional images
    Generate(commands::Generate),
    /// Measure prefill, decode and concurrent streams
    Bench(commands::Bench),
    /// Predict a model's memory from its config and headers alone
    Inspect(commands::Inspect),
    /// Check that a model computes the same things in every way on this machine
    Check(commands::Check),
    /// Download or update a model, and print its folder
    Download(commands::Download),
    /// List the models in the Hugging Face cache
    List(commands::List),
    /// Remove models from the Hugging Face cache
    Rm(commands::Rm),
    /// Save a quantised copy of a model, which mlx-lm loads too
    Convert(commands::Convert),
    /// Print a shell's completion script
    Completions(commands::Completions),
    #[command(skip)]
    Version,
}

pub fn main() -> ExitCode {
    let outcome = layers::parse::<Cli>().and_then(|(cli, tables)| match cli.command.unwrap_or(Command::Version) {
        Command::Serve(command) => command.run(&tables),
        Command::Chat(command) => command.run(),
        Command::Generate(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Inspect(command) => command.run(&tables),
        Command::Check(command) => command.run(),
        Command::Download(command) => command.run(),
        Command::List(command) => command.run(),
        Command::Rm(command) => command.run(),
        Command::Convert(command) => command.run(),
        Command::Completions(command) => command.run(),
        Command::Version => {
            println!("tailrace {} ({})", env!("CARGO_PKG_VERSION"), start::backend(Device::best()));
            Ok(())
        }
    });
    let status = if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    logs::finish(outcome.err());
    status
}
