//! The `gpuferry` command.

mod arguments;
mod collisions;
mod exec;
#[cfg(test)]
mod fuzz;
mod info;
mod interrupt;
mod load;
mod npy;
mod out_of_memory;
mod output;
mod run;
mod values;
mod views;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpuferry::{Device, DeviceSelector};
use gpuferry_report::Report;

use crate::arguments::{Arguments, Command, ViewArguments};
use crate::views::Views;

fn main() -> ExitCode {
    out_of_memory::report_as_error();
    let arguments = Arguments::parse();
    let (ended, failure) = match &arguments.command {
        Command::Exec(exec) => (exec::run(&arguments, exec), ExitCode::from(exec::OWN_FAILURE)),
        _ => (execute(arguments).map(|()| ExitCode::SUCCESS), ExitCode::FAILURE),
    };
    ended.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error:#}");
        failure
    })
}

fn execute(Arguments { device, json, command }: Arguments) -> Result<()> {
    collisions::check(&command)?;
    let views = views_of(&command)?;
    let mut report = perform(device, command, views.are_wanted())?;
    views.show(&mut report, std::io::stdout());
    let saved = views.save(&report.recorded);
    let text = if json { format!("{:#}", report.to_json()) } else { report.text.clone() };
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
    report.failure.map_or(saved, Err)
}

fn views_of(command: &Command) -> Result<Views> {
    match command {
        Command::Info | Command::Exec(_) => Views::new(&ViewArguments::default()),
        Command::Vecadd { views, .. }
        | Command::Bench { views, .. }
        | Command::Load { views, .. } => Views::new(views),
        Command::Run(run) => Views::new(&run.views),
        Command::Report { report, .. } => {
            let views = ViewArguments { timeline: true, trace: None, report: report.clone() };
            Views::new(&views)
        }
    }
}

fn perform(wanted: Option<DeviceSelector>, command: Command, is_traced: bool) -> Result<Report> {
    let selector = || wanted.map_or_else(DeviceSelector::from_env, Ok);
    let open_and_tell = || {
        let selector = selector()?;
        Device::builder().open(selector).map_err(|error| info::explain(selector, error)).inspect(
            |device| {
                if let Some(reason) = device.fallback_reason() {
                    let _ = writeln!(
                        std::io::stderr(),
                        "note: using the CPU device, as there is {reason}"
                    );
                }
            },
        )
    };
    match command {
        Command::Exec(_) => unreachable!("it reports by itself, on stderr"),
        Command::Info => info::run(selector()?),
        Command::Vecadd { n, .. } => gpuferry_bench::vecadd::run(&open_and_tell()?, n, is_traced),
        Command::Load { model, .. } => load::run(&open_and_tell()?, &model, is_traced),
        Command::Run(arguments) => run::run(&open_and_tell()?, &arguments, is_traced),
        Command::Bench { suite, quick, .. } => {
            gpuferry_bench::run(&open_and_tell()?, selector()?, suite, quick, is_traced)
        }
        Command::Report { saved, .. } => views::load(&saved),
    }
}
