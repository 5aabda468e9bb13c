//! Which files the command may write, and what it keeps of an earlier one.

use std::fs::{hard_link, read, set_permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use crate::shell::Shell;

fn with_input() -> Shell {
    let shell = Shell::new();
    shell.save("a.npy", "|u1", "(1,)", &[7u8]);
    shell
}

#[test]
fn no_output_overwrites_another_file_of_the_command() {
    let shell = with_input();
    shell.write("k.cu", b"a kernel");
    symlink("a.npy", shell.path("soft")).unwrap();
    symlink("b.npy", shell.path("dangling")).unwrap();
    hard_link(shell.path("a.npy"), shell.path("hard")).unwrap();
    let run = "run k.cu a.npy -o b.npy";
    for name in ["a.npy", "soft", "hard", "k.cu", "./b.npy", "dangling"] {
        let variable = format!("export GPUFERRY_TRACE={name}");
        shell.refuses(&variable, run, 1, &["GPUFERRY_TRACE would overwrite", name]);
        for flag in ["--trace", "--report"] {
            shell.refuses("", &format!("{run} {flag} {name}"), 1, &[flag, "would overwrite"]);
        }
    }
    for line in [
        "run k.cu a.npy -o k.cu",
        "run copy a.npy -o dangling --trace b.npy",
        "vecadd --n 1 --trace same --report same",
        "vecadd --n 1 --trace t.json",
        "bench --trace t.json",
        "report a.npy -o hard",
    ] {
        shell.refuses("export GPUFERRY_TRACE=t.json", line, 1, &["would overwrite"]);
    }
    assert_eq!(shell.load::<u8>("a.npy").1, [7]);
    assert_eq!(read(shell.path("k.cu")).unwrap(), b"a kernel");
}

#[test]
fn the_variable_may_name_the_trace_that_is_shown() {
    let shell = with_input();
    for line in ["run copy a.npy -o copy", "report t.json"] {
        let output = shell.command("export GPUFERRY_TRACE=t.json", line).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn a_read_only_output_is_refused() {
    let shell = with_input();
    shell.write("kept", b"old");
    set_permissions(shell.path("kept"), PermissionsExt::from_mode(0o444)).unwrap();
    for line in ["run copy a.npy -o kept", "vecadd --n 1 --trace kept", "report a.npy -o kept"] {
        shell.refuses("", line, 1, &["kept", "read-only"]);
    }
    assert_eq!(read(shell.path("kept")).unwrap(), b"old");
}

#[test]
fn a_dangling_link_is_written_through() {
    let shell = with_input();
    std::fs::create_dir(shell.path("sub")).unwrap();
    for (link, target) in
        [("first", "sub/second"), ("sub/second", "new.npy"), ("lost", "no/x"), ("loop", "loop")]
    {
        symlink(target, shell.path(link)).unwrap();
    }
    shell.json("run copy a.npy -o first");
    assert!(shell.path("first").is_symlink() && shell.path("sub/second").is_symlink());
    assert_eq!(shell.load::<u8>("sub/new.npy").1, [7]);
    shell.refuses("", "run copy a.npy -o lost", 1, &["no folder"]);
    shell.refuses("", "run copy a.npy -o loop", 1, &["symbolic links"]);
}

#[test]
fn a_saved_trace_keeps_links_permissions_and_descriptors() {
    let shell = Shell::new();
    let trace_to = |name: &str, rest: &str| {
        let variable = format!("export GPUFERRY_TRACE={name}");
        let output = shell.command(&variable, &format!("info {rest}")).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let is_trace = |name: &str| {
        gpuferry::trace::Report::read_json(&read(shell.path(name)).unwrap()[..]).is_ok()
    };
    for name in ["real", "linked", "held"] {
        shell.write(name, &[b'x'; 100_000]);
    }
    set_permissions(shell.path("real"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("real", shell.path("soft")).unwrap();
    symlink("new", shell.path("dangling")).unwrap();
    hard_link(shell.path("linked"), shell.path("hard")).unwrap();
    let held = shell.path("held").metadata().unwrap().ino();
    for name in ["soft", "dangling", "hard", "/dev/fd/7"] {
        trace_to(name, "7>>held");
    }
    assert!(["real", "new", "linked", "held"].into_iter().all(is_trace));
    assert_eq!(shell.path("real").metadata().unwrap().mode() & 0o777, 0o640);
    assert_eq!(shell.path("held").metadata().unwrap().ino(), held);
    assert!(trace_to("/dev/stdout", "").contains("traceEvents"));
}
