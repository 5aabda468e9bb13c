//! Traces that are saved and shown together.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Trace;
use crate::error::{Error, Result};
use crate::host::output_file;

/// Traces, and any bandwidths that were measured beside them. It displays as each trace in turn.
///
/// ```
/// # use gpuferry::trace::Report;
/// # let trace = gpuferry::Device::auto()?.start_trace("nothing")?.finish()?;
/// let report = Report::from(trace);
/// let (for_perfetto, page) = (report.to_json(), report.to_html());
/// assert_eq!(Report::read_json(for_perfetto.as_bytes())?, report);
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// Each has a timeline and a verdict of its own.
    pub traces: Vec<Trace>,
    /// Without any, the page charts the first trace's link.
    pub curves: Vec<Curve>,
}

/// Bandwidth against size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Curve {
    /// Curves with the same title share a chart.
    pub chart: String,
    /// What the legend calls it.
    pub name: String,
    /// Bytes, and bytes a second.
    pub points: Vec<(usize, f64)>,
}

impl Curve {
    /// A curve through those of the points that have a size and a finite rate.
    pub fn new(
        chart: impl Into<String>,
        name: impl Into<String>,
        points: impl IntoIterator<Item = (usize, f64)>,
    ) -> Self {
        let mut points = Vec::from_iter(points);
        points.retain(|&(bytes, rate)| bytes > 0 && (0.0..f64::MAX).contains(&rate));
        points.sort_by_key(|&(bytes, _)| bytes);
        Self { chart: chart.into(), name: name.into(), points }
    }
}

impl Report {
    /// Writes [the page](Self::to_html) if the name ends in `.html`, and otherwise [JSON](Self::to_json).
    /// If the disk is full, an earlier file of that name is kept. The page needs the default feature `html`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let text = match path
            .as_ref()
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("html"))
        {
            #[cfg(feature = "html")]
            true => self.to_html(),
            #[cfg(not(feature = "html"))]
            true => {
                let problem =
                    "a page needs gpuferry's feature `html`; turn it on, or save the trace as JSON";
                return Err(Error::invalid("trace file", problem));
            }
            false => self.to_json(),
        };
        output_file::write(path.as_ref(), text.as_bytes())
            .map_err(|error| Error::unwritable(path.as_ref(), error))
    }
}

impl Trace {
    /// Saves it as a [report](Report::save) of its own.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Report::from(self.clone()).save(path)
    }
}

impl From<Trace> for Report {
    fn from(trace: Trace) -> Self {
        Self::from_iter([trace])
    }
}

impl FromIterator<Trace> for Report {
    fn from_iter<I: IntoIterator<Item = Trace>>(traces: I) -> Self {
        Self { traces: traces.into_iter().collect(), curves: Vec::new() }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.traces.iter().map(Trace::to_string)).join("\n\n"))
    }
}
