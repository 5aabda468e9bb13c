//! Progress bars. They go to standard error, and only if that is a terminal.

pub use indicatif::ProgressBar;
use indicatif::{ProgressFinish, ProgressStyle};

pub fn steps(count: usize) -> ProgressBar {
    bar(count, "{wide_bar} {percent:>3}% {msg:24}")
}

pub fn bytes(count: usize) -> ProgressBar {
    bar(count, "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {msg}")
}

fn bar(len: usize, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    ProgressBar::new(len as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}
