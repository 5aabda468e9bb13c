//! `gpuferry exec`: runs a program with our library preloaded, and reports on it.

mod child;
mod library;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use gpuferry::interposition::{Counts, Settings, Summary, Tally};
use gpuferry::trace;
use gpuferry_report::Report;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::arguments::{Arguments, ExecArguments, ViewArguments};
use crate::collisions;
use crate::views::Views;

/// The three statuses that `env` and `timeout` have for themselves.
pub const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

const COUNTS: &str = "counts";
/// AddressSanitizer would refuse to start behind any preloaded library.
const ASAN_OPTION: &str = "verify_asan_link_order=0";

type Variables = Vec<(&'static str, OsString)>;

pub fn run(
    Arguments { device, json, command }: &Arguments,
    exec: &ExecArguments,
) -> Result<ExitCode> {
    ensure!(
        device.is_none(),
        "exec takes no --device, as the program chooses its GPUs; set CUDA_VISIBLE_DEVICES instead"
    );
    collisions::check(command)?;
    if exec.print_env {
        return print_variables(exec, *json).map(|()| ExitCode::SUCCESS);
    }
    let is_traced = exec.observe || exec.views.are_wanted();
    if exec.quiet && !is_traced && !json {
        // With nothing to report, the program can take over this very process.
        let settings = Settings { observe: false, summary: Summary::Dropped, trace: None };
        let error = child::replace_this_process(command_line(exec, &settings)?);
        return Ok(not_started(&exec.program[0], &error));
    }

    // No thread may start before this, or it would take the signals.
    let signals = child::Signals::block();
    let views = Views::new(&ViewArguments { timeline: is_traced, ..exec.views.clone() })?;
    let (folder, tally) = shared_folder().with_context(|| {
        format!(
            "can't keep the program's counts in {}; set TMPDIR to a folder with room",
            std::env::temp_dir().display()
        )
    })?;
    let place = folder.path();
    let settings = Settings {
        observe: exec.observe,
        summary: Summary::Shared(place.join(COUNTS)),
        trace: is_traced.then(|| place.join("%p.json")),
    };
    let status = match child::run(command_line(exec, &settings)?, &signals) {
        Ok(status) => status,
        Err(error) => return Ok(not_started(&exec.program[0], &error)),
    };
    let reported = report(exec, *json, &tally.counts(), views, place);
    drop(folder);
    match reported {
        Err(error) if status.success() => return Err(error),
        Err(error) => drop(writeln!(io::stderr(), "error: {error:#}")),
        Ok(()) => {}
    }
    Ok(child::end_like(status))
}

/// Where the program's processes leave their counts and traces. Its path is absolute.
fn shared_folder() -> io::Result<(TempDir, &'static Tally)> {
    let folder = TempDir::with_prefix("gpuferry-")?;
    let tally = Tally::shared(&File::create_new(folder.path().join(COUNTS))?)?;
    Ok((folder, tally))
}

/// Ours comes last, so that the libraries that were there see the program's calls as before.
fn variables(settings: &Settings) -> Result<Variables> {
    let (ours, earlier) = (library::path()?, std::env::var_os("LD_PRELOAD").unwrap_or_default());
    let others = earlier.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes);
    let others =
        others.filter(|path| !path.is_empty() && Path::new(path).file_name() != ours.file_name());
    let preloaded = Vec::from_iter(others.chain([ours.as_os_str()])).join(OsStr::new(":"));
    // The user's options come later, and win.
    let options = std::env::var_os("ASAN_OPTIONS").filter(|options| !options.is_empty());
    let has_ours = options
        .as_ref()
        .is_some_and(|options| options.as_bytes().starts_with(ASAN_OPTION.as_bytes()));
    let options =
        Vec::from_iter((!has_ours).then(|| ASAN_OPTION.into()).into_iter().chain(options));
    let own = [("LD_PRELOAD", preloaded), ("ASAN_OPTIONS", options.join(OsStr::new(":")))];
    Ok(own.into_iter().chain(settings.variables()).collect())
}

fn command_line(exec: &ExecArguments, settings: &Settings) -> Result<Command> {
    let mut command = Command::new(&exec.program[0]);
    command.args(&exec.program[1..]).envs(variables(settings)?);
    Ok(command)
}

fn print_variables(exec: &ExecArguments, json: bool) -> Result<()> {
    ensure!(
        !exec.observe || exec.views.trace.is_some(),
        "with --print-env, --observe needs a file to write; add --trace 'trace-%p.json'"
    );
    let settings = Settings {
        observe: exec.observe,
        summary: if exec.quiet { Summary::Dropped } else { Summary::Printed },
        trace: exec.views.trace.as_ref().map(std::path::absolute).transpose()?,
    };
    let (mut lines, mut fields) = (String::new(), Map::new());
    for (name, value) in variables(&settings)? {
        let value = value.to_str().with_context(|| {
            format!("{name} would be {value:?}, which is no UTF-8; use another path")
        })?;
        // Docker takes quotes for a part of the value, so they come only where a shell needs them.
        let is_plain = value.chars().all(|c| c.is_alphanumeric() || "%+,-./:=@_".contains(c));
        lines +=
            &format!("{name}={}\n", if is_plain { value.into() } else { shlex::try_quote(value)? });
        fields.insert(name.into(), value.into());
    }
    let mut report = Report::default();
    report.detail("variables", Value::Object(fields));
    let text = if json { format!("{:#}\n", report.to_json()) } else { lines };
    io::stdout().write_all(text.as_bytes()).context("can't write the variables")
}

fn not_started(program: &OsStr, error: &io::Error) -> ExitCode {
    let (path, name) = (Path::new(program), format!("{:?}", program.to_string_lossy()));
    let is_bare = !program.as_bytes().contains(&b'/');
    let (status, remedy) = match error.kind() {
        ErrorKind::NotFound if is_bare && path.is_file() => {
            (NOT_FOUND, "put ./ before a program in this folder")
        }
        ErrorKind::NotFound if path.is_file() => {
            (NOT_FOUND, "check the interpreter that it names, and its line endings")
        }
        ErrorKind::NotFound if program.as_bytes().contains(&b' ') => {
            (NOT_FOUND, "give the program and each argument as words of their own")
        }
        ErrorKind::NotFound => (NOT_FOUND, "check its name, and PATH"),
        _ => (NOT_EXECUTABLE, "check that it is a program, and that you may execute it"),
    };
    let _ = writeln!(io::stderr(), "error: can't run {name}: {error}; {remedy}");
    status.into()
}

/// It goes to stderr, since stdout is the program's.
fn report(
    exec: &ExecArguments,
    json: bool,
    counts: &Counts,
    views: Views,
    folder: &Path,
) -> Result<()> {
    let mut report = Report::default();
    // The program may have emptied the temporary folder.
    if folder.exists() {
        report.recorded = read_traces(folder).context("can't read the program's traces")?;
    }
    if !exec.quiet {
        report.paragraph(counts);
    }
    if counts.unsaved_recordings > 0 {
        report.paragraph(
            "gpuferry: a trace is missing. A process writes its own at a normal exit, so not if it is killed, still runs, finds TMPDIR full, or calls _exit, as Python's forked workers do.",
        );
    }
    let passed = counts.passed.iter().map(
        |(reason, count)| json!({"reason": reason, "copies": count.copies, "bytes": count.bytes}),
    );
    let (taken, ms) = (counts.taken, counts.taken_time.as_secs_f64() * 1e3);
    report.detail("taken", json!({"copies": taken.copies, "bytes": taken.bytes, "ms": ms}));
    report.detail("passed", passed.collect::<Value>());
    views.show(&mut report, io::stderr());
    let text = if json { format!("{:#}", report.to_json()) } else { report.text.clone() };
    if !text.is_empty() {
        let _ = writeln!(io::stderr(), "{text}");
    }
    views.save(&report.recorded)
}

/// In the order of the processes' ids.
fn read_traces(folder: &Path) -> Result<trace::Report> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let id = || path.file_name()?.to_str()?.strip_suffix(".json")?.parse::<u32>().ok();
        files.extend(id().map(|id| (id, path.clone())));
    }
    files.sort();
    let read = |(_, path): &(u32, _)| Ok(trace::Report::read_json(File::open(path)?)?.traces);
    Ok(files.iter().map(read).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}
