//! `gpuferry bench streams`: what one stream's work costs another's.

mod drops;
mod futures;
mod kernels;
mod pending;
mod spin;
mod tracking;
mod urgent;

use anyhow::Result;
use gpuferry::Device;
use gpuferry_report::{Report, progress};

use super::section::Section;

type Part = fn(&mut Section<'_>) -> Result<()>;

pub fn run(report: &mut Report, device: &Device, quick: bool) -> Result<()> {
    let parts: [(&str, Part); 6] = [
        ("kernels", kernels::run),
        ("urgent copies", urgent::run),
        ("ordering", tracking::run),
        ("pending copies", pending::run),
        ("drops", drops::run),
        ("futures", futures::run),
    ];
    let (mut section, bar) =
        (Section::new(report, device, "streams", quick), progress::steps(parts.len()));
    for (name, part) in parts {
        bar.set_message(name);
        part(&mut section)?;
        bar.inc(1);
    }
    section.finish();
    Ok(())
}
