//! The environment variables through which `gpuferry exec` instructs the library that it preloads.
#![forbid(unsafe_code)]

use std::ffi::OsString;
use std::path::PathBuf;

use crate::host::environment::{switch, variable};

const OBSERVE: &str = "GPUFERRY_EXEC_OBSERVE";
const SUMMARY: &str = "GPUFERRY_EXEC_SUMMARY";
const TRACE: &str = "GPUFERRY_EXEC_TRACE";

/// What the preloaded library does in each process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Every copy goes to the driver.
    pub observe: bool,
    /// Where the counts of its copies go.
    pub summary: Summary,
    /// The file for its trace, in which `%p` stands for its id.
    pub trace: Option<PathBuf>,
}

/// Where a process's counts go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Summary {
    /// To stderr at its exit, if it made any copy.
    Printed,
    /// Nowhere.
    Dropped,
    /// Into the [`Tally`](super::Tally) in this file, whose path is absolute.
    Shared(PathBuf),
}

impl Settings {
    /// A value that makes no sense counts as unset, since nothing may stop the program.
    pub fn from_env() -> Self {
        let as_switch = |name| switch(variable(name)?.to_str()?);
        let shared = variable(SUMMARY).map(PathBuf::from).filter(|path| path.is_absolute());
        Self {
            observe: as_switch(OBSERVE) == Some(true),
            summary: match as_switch(SUMMARY) {
                Some(false) => Summary::Dropped,
                _ => shared.map_or(Summary::Printed, Summary::Shared),
            },
            trace: variable(TRACE).filter(|_| as_switch(TRACE).is_none()).map(PathBuf::from),
        }
    }

    /// All of them, so that none of an earlier setting is left.
    pub fn variables(&self) -> [(&'static str, OsString); 3] {
        let as_switch = |is_on| if is_on { "1" } else { "0" }.into();
        let summary = match &self.summary {
            Summary::Shared(path) => path.into(),
            other => as_switch(*other == Summary::Printed),
        };
        let trace = self.trace.clone().map_or(as_switch(false), Into::into);
        [(OBSERVE, as_switch(self.observe)), (SUMMARY, summary), (TRACE, trace)]
    }

    /// The file for this process's trace. Only its name may hold `%p`.
    pub fn own_trace(&self) -> Option<PathBuf> {
        let path = self.trace.as_ref()?;
        let id = std::process::id().to_string();
        let name = path.file_name().and_then(|name| Some(name.to_str()?.replace("%p", &id)));
        Some(name.map_or(path.clone(), |name| path.with_file_name(name)))
    }
}
