use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::error::Error;
use crate::trace::SpanKind::{Closure, HostCopyUp, Pipeline};
use crate::trace::sketch::{pipeline, span, trace};
use crate::trace::{Cause, Curve, Report};

/// `gpuferry vecadd --trace` on an H100. Every release has to read it.
const FORMAT_1: &str = include_str!("format-1.json");

fn report() -> Report {
    let on_thread = [span(Pipeline, "", 0.0, 9.0), span(Closure, "", 1.0, 0.123456)];
    let crossing = [0.0, 0.5, 1.0].map(|start| span(HostCopyUp, "a \"b\"\n", start, 1.2));
    let traces = [
        trace(pipeline(3, 1.0, [1.0; 3])),
        trace([]),
        trace(on_thread.into_iter().chain(crossing)),
    ];
    Report {
        traces: traces.into(),
        curves: vec![Curve::new("Up", "a", [(4096, 1e9), (0, 1.0), (1, f64::NAN)])],
    }
}

fn refusal(text: &[u8]) -> String {
    match Report::read_json(text) {
        Err(Error::InvalidTrace { problem }) => problem,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_report_comes_back_whole_however_it_was_saved_since() {
    let json = report().to_json();
    let indented =
        format!("{:#}", serde_json::from_str::<Value>(&json).unwrap()).replace('\n', "\r\n");
    for text in [&json, &format!("\u{feff} \n{json}"), &indented] {
        assert_eq!(Report::read_json(text.as_bytes()).unwrap(), report());
    }
}

#[test]
fn format_1_opens_whole() {
    let report = Report::read_json(FORMAT_1.as_bytes()).unwrap();
    let causes = Vec::from_iter(report.traces.iter().map(|trace| trace.verdict().cause));
    assert_eq!(causes[..3], [Cause::DriverRoute, Cause::NoOverlap, Cause::TransferBound]);
    let spans: usize = report.traces.iter().map(|trace| trace.spans.len()).sum();
    assert_eq!(spans, FORMAT_1.matches(r#""ph":"X""#).count());
}

#[test]
fn the_spans_of_one_thread_nest_or_are_apart() {
    let json = report().to_json();
    assert!(json.starts_with(r#"{"traceEvents":["#));
    let (file, mut threads) =
        (serde_json::from_str::<Value>(&json).unwrap(), HashMap::<_, Vec<_>>::new());
    for event in file["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X") {
        let [start, length] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
        let earlier = threads.entry(event["tid"].as_u64()).or_default();
        assert!(earlier.iter().all(|&end| end <= start || start + length <= end));
        earlier.push(start + length);
    }
    assert_eq!(threads.len(), 3 + 1 + 3);
}

#[test]
fn what_is_no_trace_is_named() {
    let json = report().to_json();
    let changed = |from, to| json.replacen(from, to, 1).into_bytes();
    for (text, words) in [
        (vec![], "no trace"),
        (br#"{"traceEvents": []}"#.to_vec(), "no trace"),
        (json.encode_utf16().flat_map(u16::to_be_bytes).collect(), "UTF-8"),
        (json.as_bytes()[..json.len() / 2].to_vec(), "damaged"),
        (changed(r#""format":1"#, r#""format":2"#), "format 2"),
        (changed(r#""dur":1000.0"#, r#""dur":-1.0"#), "time of -1"),
        (changed(r#""dur":1000.0"#, r#""dur":1e300"#), "time of 1e300"),
        (changed(r#""X","pid":1"#, r#""X","pid":0"#), "process 0"),
        (changed(r#""bytes":4096"#, r#""bytes":0"#), "rising sizes"),
    ] {
        assert!(refusal(&text).contains(words), "{} lacks {words}", refusal(&text));
    }
    assert!(Report::read_json(std::io::repeat(0)).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_numbers_in_a_file_are_refused_or_shown(changes in prop::collection::vec((any::<prop::sample::Index>(), 0..8usize), 1..12)) {
        const ODD: [&str; 8] = ["0", "1", "2", "18446744073709551615", "999999999999999", "1000000", "63", "4294967296"];
        let mut small = Report::read_json(FORMAT_1.as_bytes()).unwrap();
        small.traces.iter_mut().for_each(|trace| trace.spans.truncate(14));
        small.curves = report().curves;
        let json = small.to_json();
        let is_numeric = |c: &u8| c.is_ascii_digit() || *c == b'.';
        let mut tokens = Vec::from_iter(json.as_bytes().chunk_by(|a, b| is_numeric(a) == is_numeric(b)));
        let numbers = Vec::from_iter((0..tokens.len()).filter(|&at| is_numeric(&tokens[at][0])));
        for (place, odd) in changes {
            tokens[*place.get(&numbers)] = ODD[odd].as_bytes();
        }
        if let Ok(report) = Report::read_json(&tokens.concat()[..]) {
            let shown = report.to_string() + &report.to_html();
            prop_assert!(!shown.contains("NaN") && !shown.contains("inf"), "{}", report);
            prop_assert_eq!(Report::read_json(report.to_json().as_bytes()).unwrap().traces.len(), report.traces.len());
        }
    }
}
