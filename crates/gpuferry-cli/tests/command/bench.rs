//! `info`, `vecadd` and `bench` report what they should.

use serde_json::Value;

use crate::shell::Shell;

fn names(report: &Value) -> Vec<&str> {
    report["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|result| result["name"].as_str().unwrap())
        .collect()
}

#[test]
fn info_says_why_there_is_no_gpu() {
    let output = Shell::new()
        .command("export CUDA_VISIBLE_DEVICES= GPUFERRY_DEVICE=", "info")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success()
            && text.contains("no usable GPU: ")
            && text.contains("CPU device (chosen)"),
        "{text}"
    );
}

#[test]
fn the_flag_outranks_the_variable() {
    let output = Shell::new()
        .command("export GPUFERRY_DEVICE=99", "--device cpu info --json")
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        (&report["device"]["kind"], &report["device"]["fallback_reason"]),
        (&"cpu".into(), &Value::Null)
    );
}

#[test]
fn vecadd_checks_five_routes_at_any_size() {
    for n in [0, 3, 1_000_001] {
        let report = Shell::new().json(&format!("vecadd --n {n}"));
        assert_eq!(
            names(&report),
            [
                "serial-pageable",
                "serial-pinned",
                "four-streams",
                "pipeline-pinned",
                "pipeline-pageable"
            ]
        );
        let has_stages = report["results"]
            .as_array()
            .unwrap()
            .iter()
            .map(|result| result["kernel_ms"].is_number());
        assert!(has_stages.eq([true, true, false, false, false]));
        assert_eq!(report["results"][0]["unit"], "ms");
    }
}

#[test]
fn vecadd_labels_the_cpu_and_concludes() {
    let text = Shell::new().text("vecadd --n 1000 --device cpu");
    assert_eq!(text.matches("PASS").count(), 5);
    assert!(
        ["not a GPU's", "dominate", "Pinning gained", "Overlap gained"]
            .iter()
            .all(|words| text.contains(words)),
        "{text}"
    );
}

#[test]
fn bench_has_a_link_only_on_a_gpu() {
    let report = Shell::new().json("bench copy --quick");
    let on_gpu = report["device"]["kind"] == "cuda";
    assert!(names(&report).contains(&"copy/down/16MiB/ordinary"));
    assert_eq!(names(&report).contains(&"copy/up/4KiB/link"), on_gpu);
    assert_eq!(report["targets"].as_array().unwrap().is_empty(), !on_gpu);
}

#[test]
fn bench_streams_leaves_out_what_a_device_lacks() {
    let report = Shell::new().json("bench streams --quick");
    let (names, on_gpu) = (names(&report), report["device"]["kind"] == "cuda");
    for name in [
        "urgent/down/ordinary/high-pinned",
        "bulk/up/pinned/alone",
        "4KiB/up/scoped",
        "drop/device",
        "future/down/unattended",
    ] {
        assert!(names.contains(&&*format!("streams/{name}")), "{name}");
    }
    for name in ["kernel/high", "4KiB/up/link", "drop/cuMemFree"] {
        assert_eq!(names.contains(&&*format!("streams/{name}")), on_gpu, "{name}");
    }
    assert_eq!(report["targets"].as_array().unwrap().is_empty(), !on_gpu);
}

#[test]
fn bench_checks_shapes_and_names_their_routes() {
    for (suite, name, route) in [
        ("pitched", "down/200in256/64rows/both/pinned", "pinned"),
        ("gather", "up/8192x4KiB/ordinary", "staged"),
    ] {
        let report = Shell::new().json(&format!("bench {suite} --quick"));
        let position = names(&report).iter().position(|found| *found == format!("{suite}/{name}"));
        assert_eq!(report["results"][position.unwrap()]["route"], route);
        let on_gpu = report["device"]["kind"] == "cuda";
        assert_eq!(report["targets"].as_array().unwrap().is_empty(), !on_gpu);
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(Shell::new().command("", "info").stdout(writer).status().unwrap().success());
}
