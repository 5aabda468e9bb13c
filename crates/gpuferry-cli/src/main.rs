//! The `gpuferry` command.

mod arguments;
mod bench;
mod info;
mod measure;
mod npy;
mod progress;
mod report;
mod run;
mod vecadd;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpuferry::{Device, DeviceSelector};

use crate::arguments::{Arguments, Command};

fn main() -> ExitCode {
    match execute(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(Arguments { device, json, command }: Arguments) -> Result<()> {
    let selector = device.map_or_else(DeviceSelector::from_env, Ok)?;
    let device = Device::builder().open(selector)?;
    if let Some(reason) = device.fallback_reason().filter(|_| !matches!(command, Command::Info)) {
        let _ = writeln!(std::io::stderr(), "note: using the CPU device, as there is {reason}");
    }
    let report = match command {
        Command::Info => info::run(&device),
        Command::Vecadd { n } => vecadd::run(&device, n)?,
        Command::Run(arguments) => run::run(&device, &arguments)?,
        Command::Bench { suite, quick } => bench::run(&device, selector, suite, quick)?,
    };
    let text = if json { format!("{:#}", report.to_json(&device)) } else { report.text.clone() };
    match writeln!(std::io::stdout(), "{text}") {
        // The reader has seen all that it wants.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        written => written.context("can't write the report")?,
    }
    let wrong = report.wrong_results();
    ensure!(
        wrong.is_empty(),
        "wrong bytes in {}; please report this, with the output of `gpuferry info`",
        wrong.join(", ")
    );
    Ok(())
}
