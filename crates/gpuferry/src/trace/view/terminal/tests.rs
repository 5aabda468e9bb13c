use unicode_width::UnicodeWidthStr;

use crate::trace::SpanKind::{HostWait, Kernel, Upload};
use crate::trace::sketch::{pipeline, span, trace};

#[test]
fn a_timeline_reads_without_colour() {
    let spans = pipeline(2, 10.0, [10.0; 3])
        .into_iter()
        .chain([span(HostWait, "up", 1.0, 39.0), span(Kernel, "compute", 35.0, 0.1)]);
    let text = trace(spans).timeline().width(54).to_string();
    let lanes = "\
test: 40.0 ms on Sketch, 8 spans

thread main | .......................................|
up          |UUUUUUUUUUUUUUUUUUUU                    |
compute     |          KKKKKKKKKKKKKKKKKKKK     k    |
down        |                    DDDDDDDDDDDDDDDDDDDD|
            0                20.0 ms          40.0 ms
U upload, K kernel, D download, . waiting; lower case
or a comma: under half of the time
";
    assert!(text.starts_with(lanes) && text.contains("Verdict: too-few-chunks."), "{text}");
}

#[test]
fn colour_changes_nothing_else() {
    let trace = trace(pipeline(5, 1.0, [1.0; 3]));
    let painted = trace.timeline().color(true).to_string();
    let mut parts = painted.split('\x1b');
    let first = parts.next().into_iter();
    let stripped =
        String::from_iter(first.chain(parts.map(|part| part.split_once('m').unwrap().1)));
    assert!(painted.contains("\x1b[34mU") && stripped == trace.to_string());
}

#[test]
fn no_name_steers_the_terminal_or_widens_it() {
    let names = (0..100).map(|index| format!("\x1b[2J\n\u{202e}{}{index}", "流".repeat(index)));
    let trace = trace(names.map(|name| span(Upload, &name, 0.0, 1.0)));
    for width in [0, 41, 80, 200] {
        let text = trace.timeline().width(width).to_string();
        assert!(!text.contains(['\x1b', '\u{202e}']) && text.contains("77 more"));
        assert!(text.lines().all(|line| line.width() <= width.max(40)), "{text}");
    }
}
