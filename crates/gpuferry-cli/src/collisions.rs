//! Refuses a command that would write over another of its own files.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use gpuferry::{ModelFiles, OutputFile, trace};

use crate::arguments::{Command, ViewArguments};

/// What the user calls a file, and its path.
type Role<'a> = (&'static str, &'a Path);

const INPUT: &str = "an input";
const OUTPUT: &str = "--output";

pub fn check(command: &Command) -> Result<()> {
    let (mut in_use, mut written) = files_of(command);
    // These open no device, so they record nothing.
    let opens_device = !matches!(command, Command::Report { .. } | Command::Exec(_));
    let recorded = if opens_device { trace::path_from_env()? } else { None };
    written.extend(recorded.as_deref().map(|path| ("GPUFERRY_TRACE", path)));
    let model = match command {
        Command::Load { model, .. } if !written.is_empty() => Some(ModelFiles::open(model)?),
        _ => None,
    };
    if let Some(model) = &model {
        in_use.push((INPUT, model.path()));
        in_use.extend(model.tensors().iter().map(|tensor| (INPUT, tensor.path())));
        in_use.dedup();
    }
    for (role, path) in written {
        // The result replaces its file only once all inputs have been read.
        let collides = |&&(other_role, other): &&Role<'_>| {
            (role, other_role) != (OUTPUT, INPUT) && is_same_file(path, other)
        };
        if let Some((other_role, other)) = in_use.iter().find(collides) {
            bail!(
                "{role} would overwrite {}, which this command uses as {other_role}; name another file than {}",
                other.display(),
                path.display()
            );
        }
        in_use.push((role, path));
    }
    Ok(())
}

/// Those that it reads, and those that it writes.
fn files_of(command: &Command) -> (Vec<Role<'_>>, Vec<Role<'_>>) {
    fn views(ViewArguments { trace, report, .. }: &ViewArguments) -> Vec<Role<'_>> {
        let files = [("--trace", trace), ("--report", report)].into_iter();
        files.filter_map(|(flag, path)| Some((flag, path.as_deref()?))).collect()
    }
    match command {
        Command::Info => Default::default(),
        Command::Vecadd { views: files, .. }
        | Command::Bench { views: files, .. }
        | Command::Load { views: files, .. } => (Vec::new(), views(files)),
        Command::Exec(exec) => {
            // An argument that names no file yet may be a word that merely looks like one.
            let named = exec.program.iter().map(Path::new).filter(|path| path.is_file());
            (named.map(|path| ("a part of the program's line", path)).collect(), views(&exec.views))
        }
        Command::Run(run) => {
            // A built-in kernel's name has no ending.
            let kernel = run.kernel.extension().map(|_| ("its kernel", &*run.kernel));
            let read = run.inputs.iter().map(|path| (INPUT, &**path)).chain(kernel).collect();
            (read, [vec![(OUTPUT, &*run.output)], views(&run.views)].concat())
        }
        Command::Report { saved, report } => {
            (vec![(INPUT, saved)], report.iter().map(|path| ("--report", &**path)).collect())
        }
    }
}

/// Whether two paths lead to one file, which need not exist yet.
fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let place = |path: &Path| {
        let path = OutputFile::destination(path).ok()?;
        Some((identity(path.parent()?)?, path.file_name()?.to_owned()))
    };
    (identity(a).is_some() && identity(a) == identity(b))
        || (place(a).is_some() && place(a) == place(b))
}
