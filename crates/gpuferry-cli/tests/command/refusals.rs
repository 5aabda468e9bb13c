//! Bad input gets its cause and status 1, bad usage gets status 2, and neither harms a file.

use crate::shell::{Shell, dict, npy};

#[test]
fn bad_files_name_their_fault() {
    let shell = Shell::new();
    let described = |descr, shape| npy(1, &dict(descr, false, shape), &[0; 8]);
    for (bytes, words) in [
        (vec![], &["not a .npy"][..]),
        (b"PK\x03\x04....".to_vec(), &["unzip"]),
        (described("<f4", "(2,)")[..30].to_vec(), &["cut short"]),
        (described("<f4", "(3,)"), &["cut short", "12", "8"]),
        (described("<f4", "(1000000000000,)"), &["cut short", "4000000000000"]),
        (described("<f4", "(4294967296, 4294967296)"), &["larger than any file"]),
        (described("<f4", "(0, 99999999999999999999999)"), &["larger than any file"]),
        (described("<f4", "(-1,)"), &["whole numbers"]),
        (described("<f4", &format!("({})", "1,".repeat(65))), &["64 dimensions"]),
        (described("|O", "(1,)"), &["Python objects"]),
        (described("<f12", "(0,)"), &["f12", "32-bit"]),
        (described("<U2", "(1,)"), &["strings"]),
        (
            npy(1, "{'descr': [('x', '<f4')], 'fortran_order': False, 'shape': (1,)}", &[0; 4]),
            &["structured"],
        ),
        (npy(1, "{'descr': '<f4'}", &[]), &["malformed"]),
        (npy(4, "{}", &[]), &["version is 4.0"]),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), &["4294967295"]),
    ] {
        shell.write("bad.npy", &bytes);
        shell.refuses("", "run copy bad.npy -o out.npy", 1, &[words, &["bad.npy"]].concat());
    }
}

#[test]
fn requests_that_cannot_be_met_say_why() {
    let shell = Shell::new();
    shell.save("a.npy", "<f4", "(2,)", &[0f32; 2]);
    shell.save("wide.npy", "<f4", "(1, 2)", &[0f32; 2]);
    shell.save("half.npy", "<f2", "(2,)", &[0u16; 2]);
    for (line, words) in [
        ("run copy none.npy -o o.npy", &["none.npy", "check the path"][..]),
        ("run copy . -o o.npy", &["regular file"]),
        ("run copy a.npy -o .", &["regular file"]),
        ("run copy a.npy -o new/", &["regular file"]),
        ("run copy a.npy -o -", &["regular file"]),
        ("run copy a.npy -o no/o.npy", &["no folder"]),
        ("run add a.npy -o o.npy", &["2 inputs"]),
        ("run add a.npy wide.npy -o o.npy", &["(2,)", "(1, 2)"]),
        ("run add a.npy half.npy -o o.npy", &["f4", "f2", "astype"]),
        ("run add half.npy half.npy -o o.npy", &["not f2"]),
        ("run copy a.npy -o o.npy --out-dtype f8", &["keeps its input's type"]),
        ("run copy a.npy -o o.npy --arg f4:1", &["kernels of your own"]),
        ("run copy a.npy -o o.npy --device-budget 100", &["budget is 100"]),
        ("run copy a.npy -o o.npy --region :,:", &["a.npy", "2 against 1", "(2,)"]),
        ("run copy wide.npy -o o.npy --region 0,-3", &["axis 1", "no index -3"]),
        ("run add a.npy wide.npy -o o.npy --region 1:", &["region of", "(1,)", "(0, 2)"]),
        ("run copy a.npy -o o.npy --halo 1", &["no neighbours"]),
        ("run smooth half.npy -o o.npy", &["not f2"]),
        ("run smooth a.npy -o o.npy --out-dtype f8", &["gives f4"]),
        ("run copy a.npy -o o.npy -I .", &["kernels of your own"]),
        ("run k.cu a.npy -o o.npy -I none", &["-I", "no folder none"]),
        ("run multiply a.npy -o o.npy", &["no kernel `multiply`"]),
        ("run mine.cu a.npy -o o.npy --device cpu", &["CPU device can't run"]),
        ("run mine.ptx a.npy -o o.npy --device cpu", &["CPU device can't run"]),
        ("vecadd --n 99999999999999", &["smaller --n"]),
        ("info --device 99", &["GPU"]),
    ] {
        shell.refuses("", line, 1, words);
    }
    shell.refuses("export GPUFERRY_DEVICE=fast", "info", 1, &["GPUFERRY_DEVICE", "fast"]);
}

#[test]
fn bad_usage_is_status_2() {
    for line in [
        "",
        "frobnicate",
        "info --device fast",
        "vecadd --n many",
        "bench nothing",
        "run copy a.npy",
        "run copy a.npy -o b.npy --region ::0",
        "run k.cu a.npy -o b.npy --halo some",
        "run k.cu a.npy -o b.npy --arg 2.5",
        "run k.cu a.npy -o b.npy --out-dtype float",
        "run copy a.npy -o b.npy --device-budget 1,5GB",
    ] {
        Shell::new().refuses("", line, 2, &["help"]);
    }
}

#[test]
fn a_failed_write_leaves_the_earlier_output() {
    let shell = Shell::new();
    shell.save("a.npy", "<u4", "(2000000,)", &vec![3u32; 2_000_000]);
    shell.refuses(
        "trap '' XFSZ; ulimit -f 4096",
        "run add a.npy a.npy -o a.npy",
        1,
        &["can't write", "left as it was"],
    );
    assert!(shell.load::<u32>("a.npy").1 == vec![3; 2_000_000]);
}

#[test]
fn a_killed_run_leaves_no_file() {
    let shell = Shell::new();
    shell.save("a.npy", "<u4", "(2000000,)", &vec![3u32; 2_000_000]);
    // The limit's signal kills the process in mid-write.
    let output =
        shell.command("ulimit -c 0; ulimit -f 4096", "run copy a.npy -o b.npy").output().unwrap();
    assert_eq!((output.status.code(), shell.files()), (None, vec!["a.npy".into()]));
}
