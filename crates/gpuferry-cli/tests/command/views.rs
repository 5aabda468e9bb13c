//! `--timeline`, `--trace`, `--report` and `gpuferry report`.

use serde_json::Value;

use crate::shell::Shell;

fn trace_names(report: &Value) -> Vec<&str> {
    report["traces"]
        .as_array()
        .unwrap()
        .iter()
        .map(|trace| trace["name"].as_str().unwrap())
        .collect()
}

#[test]
fn a_saved_trace_shows_as_it_did_when_recorded() {
    let shell = Shell::new();
    let recorded = shell.json("vecadd --n 100000 --trace t.json --report first.html");
    assert_eq!(trace_names(&recorded).len(), 5);
    // It needs no device.
    let output = shell
        .command("export GPUFERRY_DEVICE=99", "report t.json --report again.html --json")
        .output()
        .unwrap();
    let shown: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        (&shown["traces"], &shown["device"]["name"]),
        (&recorded["traces"], &recorded["device"]["name"])
    );
    let [first, again] =
        ["first.html", "again.html"].map(|name| std::fs::read(shell.path(name)).unwrap());
    assert!(first == again && first.starts_with(b"<!DOCTYPE html>"));
    let text = shell.text("report t.json");
    assert!(text.matches("Verdict: ").count() == 5 && !text.contains('\x1b'), "{text}");
}

#[test]
fn nothing_is_recorded_unless_it_is_asked_for() {
    let shell = Shell::new();
    shell.save("a.npy", "<f4", "(1000,)", &[1f32; 1000]);
    assert!(shell.json("run copy a.npy -o b.npy")["traces"].is_null());
    assert_eq!(trace_names(&shell.json("run copy a.npy -o b.npy --timeline")), ["run copy"]);
    assert_eq!(shell.files(), ["a.npy", "b.npy"]);
}

#[test]
fn the_check_up_runs_every_suite_with_spreads_traces_and_curves() {
    let shell = Shell::new();
    let report = shell.json("bench --quick --report page.html");
    let (results, traces) = (report["results"].as_array().unwrap(), trace_names(&report));
    for suite in ["copy/", "pitched/", "gather/", "streams/", "overlap/", "verdicts/"] {
        let is_timed = |result: &Value| {
            result["name"].as_str().unwrap().starts_with(suite) && result["spread"].is_number()
        };
        assert!(
            results.iter().any(is_timed) && traces.iter().any(|name| name.starts_with(suite)),
            "{suite}"
        );
    }
    let page = std::fs::read_to_string(shell.path("page.html")).unwrap();
    assert!(page.contains("Bandwidth against size") && page.contains("256 KiB at "));
}

#[test]
fn views_that_cannot_be_had_say_why() {
    let shell = Shell::new();
    shell.save("a.npy", "<f4", "(2,)", &[1f32; 2]);
    shell.refuses("", "bench --trace t.html", 1, &["use --report"]);
    shell.refuses("", "bench --trace missing/t.json", 1, &["no folder"]);
    shell.refuses("", "run add a.npy -o b.npy --trace t.json", 1, &["add"]);
    shell.refuses("", "report a.npy -o page.html", 1, &["a.npy", "no trace"]);
    shell.refuses("", "report /dev/zero", 1, &["no trace"]);
    shell.refuses("", "report missing.json", 1, &["missing.json"]);
}
