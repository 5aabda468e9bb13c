//! Builds the library that `exec` preloads, for a release build to carry. `cargo install` installs
//! nothing but programs, and stable Cargo can't hand one package another's shared library.
//!
//! That compiles gpuferry a second time, so a debug build takes the library from beside itself instead.

use std::env::var;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rustc-check-cfg=cfg(carries_preload)");
    println!("cargo::rerun-if-changed=build.rs");
    if var("PROFILE")? != "release" {
        return Ok(());
    }
    for source in ["../gpuferry/src", "../gpuferry-preload", "../../Cargo.toml", "../../Cargo.lock"]
    {
        println!("cargo::rerun-if-changed={source}");
    }
    let (folder, target) = (Path::new(&var("OUT_DIR")?).join("preload"), var("TARGET")?);
    let built = Command::new(var("CARGO")?)
        .args(["build", "--release", "--locked", "--target", &target])
        .args(["--manifest-path", "../gpuferry-preload/Cargo.toml", "--target-dir"])
        .arg(&folder)
        // The outer build holds the lock of a folder that the user may have configured.
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_PROFILE_RELEASE_STRIP", "symbols")
        // A panic has to be caught before it reaches the program.
        .env("CARGO_PROFILE_RELEASE_PANIC", "unwind")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !built.success() {
        return Err("the library for `gpuferry exec` did not build; see the errors above".into());
    }
    let library = folder.join(target).join("release/libgpuferry_preload.so");
    println!("cargo::rustc-env=GPUFERRY_PRELOAD={}", library.display());
    println!("cargo::rustc-cfg=carries_preload");
    Ok(())
}
