//! A timeline and a verdict as text.

use std::fmt::{self, Write};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::{
    Lane, MOST_LANES, advice, figures, kinds, lanes, legend, link_rates, meaning, subtitle,
};
use crate::trace::times::Times;
use crate::trace::words::{plain, time};
use crate::trace::{SpanKind, Trace, Verdict};

const WIDTH: usize = 100;
const WIDTHS: std::ops::RangeInclusive<usize> = 40..=1000;

/// Displays a [`Trace`] for a terminal: a lane for each stream, in letters that read without colour,
/// and then the verdict. See [`Trace::timeline`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Timeline<'a> {
    trace: &'a Trace,
    width: usize,
    color: bool,
}

impl Trace {
    /// Displays it with a width or with colours. By itself it takes 100 columns, and no colour.
    pub fn timeline(&self) -> Timeline<'_> {
        Timeline { trace: self, width: WIDTH, color: false }
    }
}

impl Timeline<'_> {
    /// Sets the columns, from 40 to 1,000.
    pub fn width(self, columns: usize) -> Self {
        Self { width: columns.clamp(*WIDTHS.start(), *WIDTHS.end()), ..self }
    }

    /// Adds ANSI colours.
    pub fn color(self, color: bool) -> Self {
        Self { color, ..self }
    }

    fn paint(&self, kind: SpanKind, text: &str) -> String {
        if self.color { format!("\x1b[{}m{text}\x1b[0m", meaning(kind).2) } else { text.into() }
    }

    fn write_lanes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((start, end)) = self.trace.extent() else { return Ok(()) };
        let lanes = lanes(self.trace, MOST_LANES);
        let margin =
            lanes.iter().map(|lane| lane.name.width()).max().unwrap_or(0).min(self.width / 4);
        let (columns, elapsed) = (self.width - margin - 3, end.saturating_sub(start).as_secs_f64());
        let scale =
            Scale { start: start.as_secs_f64(), cell: elapsed.max(1e-9) / columns as f64, columns };
        for lane in &lanes {
            write!(f, "{} |", fitted(&lane.name, margin))?;
            for run in scale.cells(lane).chunk_by(|a, b| a.map(|a| a.0) == b.map(|b| b.0)) {
                let text =
                    String::from_iter(run.iter().map(|cell| cell.map_or(' ', |cell| cell.1)));
                f.write_str(&run[0].map_or(text.clone(), |(kind, _)| self.paint(kind, &text)))?;
            }
            writeln!(f, "|")?;
        }
        let (middle, last) = (time(elapsed / 2.0), time(elapsed));
        let (left, right) =
            (columns / 2 + middle.width() / 2, columns - columns / 2 - middle.width() / 2);
        writeln!(f, "{:margin$} 0{middle:>left$}{last:>right$}", "")?;

        let entry =
            |kind| format!("{}\u{a0}{}", meaning(kind).1, meaning(kind).3.replace(' ', "\u{a0}"));
        let entries = Vec::from_iter(legend(self.trace).into_iter().map(entry));
        let text = format!("{}; lower case or a comma: under half of the time", entries.join(", "));
        writeln!(f, "{}\n", wrapped("", &text, self.width))
    }
}

impl fmt::Display for Timeline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = format!("{}: {}", plain(&self.trace.name), subtitle(self.trace));
        writeln!(f, "{}\n", wrapped("", &title, self.width))?;
        self.write_lanes(f)?;
        writeln!(f, "{}", wrapped("Link:    ", &link_rates(self.trace), self.width))?;
        write_verdict(f, &self.trace.verdict(), self.width)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.timeline().fmt(f)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_verdict(f, self, WIDTH)
    }
}

fn write_verdict(f: &mut fmt::Formatter<'_>, verdict: &Verdict, width: usize) -> fmt::Result {
    let figures = figures(verdict).into_iter().map(|(name, value)| format!("{name}\u{a0}{value}"));
    let lines = [
        ("Time:    ", Vec::from_iter(figures).join(", ")),
        ("Verdict: ", format!("{}. {}", verdict.cause, verdict.finding)),
        ("Advice:  ", advice(verdict)),
    ];
    f.write_str(&lines.map(|(head, text)| wrapped(head, &text, width)).join("\n"))
}

struct Scale {
    start: f64,
    cell: f64,
    columns: usize,
}

impl Scale {
    /// Each cell shows the work that fills most of it. Waiting shows only where there is no work.
    fn cells(&self, lane: &Lane<'_>) -> Vec<Option<(SpanKind, char)>> {
        let mut cells = vec![(0.0, None); self.columns];
        for kind in kinds(lane.spans.iter().copied()) {
            let letter = meaning(kind).1;
            let shares = self
                .shares(&Times::of(lane.spans.iter().copied().filter(|span| span.kind == kind)));
            for (cell, share) in cells.iter_mut().zip(shares).filter(|(_, share)| *share > 0.0) {
                let rank = match kind {
                    SpanKind::Pipeline => 1.0,
                    SpanKind::HostWait | SpanKind::StreamWait => 2.0,
                    // It runs for a moment in nearly every cell.
                    SpanKind::Closure => 1.0 + 10.0 * (share - 0.1),
                    _ => 20.0 + share,
                };
                if rank > cell.0 {
                    *cell = (rank, Some((kind, if share < 0.5 { faint(letter) } else { letter })));
                }
            }
        }
        cells.into_iter().map(|(_, cell)| cell).collect()
    }

    /// How much of each cell lies within `times`. An instant counts for a little.
    fn shares(&self, times: &Times) -> Vec<f64> {
        let mut shares = vec![0.0; self.columns];
        for range in times.ranges() {
            let [from, to] = [range.start, range.end].map(|time| (time - self.start) / self.cell);
            let first = (from as usize).min(self.columns - 1);
            let end = ((to - 1e-6).ceil() as usize).clamp(first + 1, self.columns);
            for (share, column) in shares[first..end].iter_mut().zip(first..) {
                *share += (to.min(column as f64 + 1.0) - from.max(column as f64)).max(1e-9);
            }
        }
        shares
    }
}

fn faint(letter: char) -> char {
    if letter == '.' { ',' } else { letter.to_ascii_lowercase() }
}

/// Padded or cut to `columns`.
fn fitted(name: &str, columns: usize) -> String {
    let mut text = name.to_owned();
    if text.width() > columns {
        let mut used = 0;
        let fits = |c: &char| {
            used += c.width().unwrap_or(0);
            used < columns
        };
        text = name.chars().take_while(fits).chain(['…']).collect();
    }
    let padding = columns.saturating_sub(text.width());
    text + &" ".repeat(padding)
}

/// Breaks at spaces, but not at no-break ones, and indents to the head's end.
fn wrapped(head: &str, text: &str, width: usize) -> String {
    let (mut lines, mut used) = (head.to_owned(), head.len());
    for (index, word) in text.split(' ').enumerate() {
        if index > 0 && used + 1 + word.width() > width {
            let _ = write!(lines, "\n{:1$}", "", head.len());
            used = head.len();
        } else if index > 0 {
            lines.push(' ');
            used += 1;
        }
        lines += &word.replace('\u{a0}', " ");
        used += word.width();
    }
    lines
}

#[cfg(test)]
mod tests;
