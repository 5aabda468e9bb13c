//! A scratch folder to run the command in, and `.npy` files made without the command's help.

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

pub struct Shell(TempDir);

impl Shell {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn files(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn save<T: bytemuck::Pod>(&self, name: &str, descr: &str, shape: &str, values: &[T]) {
        self.write(name, &npy(1, &dict(descr, false, shape), bytemuck::cast_slice(values)));
    }

    /// A file's header text and data.
    pub fn load<T: bytemuck::Pod>(&self, name: &str) -> (String, Vec<T>) {
        let bytes = std::fs::read(self.path(name)).unwrap();
        assert_eq!(&bytes[..8], b"\x93NUMPY\x01\x00");
        let end = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
        (
            String::from_utf8(bytes[10..end].into()).unwrap().trim_end().into(),
            bytemuck::pod_collect_to_vec(&bytes[end..]),
        )
    }

    /// `setup` is shell code to run first.
    pub fn command(&self, setup: &str, line: &str) -> Command {
        // A bundle for a GPU machine holds the command elsewhere.
        let program = std::env::var_os("GPUFERRY_TEST_COMMAND")
            .unwrap_or(env!("CARGO_BIN_EXE_gpuferry").into());
        let mut command = Command::new("sh");
        command
            .arg("-c")
            .arg(format!("{setup}\nexec \"$0\" {line}"))
            .arg(program)
            .current_dir(self.0.path());
        command
    }

    pub fn run(&self, line: &str) -> Output {
        self.command("", line).output().unwrap()
    }

    #[track_caller]
    pub fn text(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        let report: Value = serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap();
        assert_eq!(report["schema"], 1);
        assert!(
            ["cpu", "cuda"].contains(&report["device"]["kind"].as_str().unwrap())
                && report["device"]["name"].is_string()
        );
        for result in report["results"].as_array().unwrap() {
            assert!(
                result["name"].is_string()
                    && result["value"].is_number()
                    && result["unit"].is_string(),
                "{result}"
            );
            assert_eq!(result["verified"], true, "{result}");
        }
        report
    }

    /// Asserts the status, the words of the message, and that no file came or went.
    #[track_caller]
    pub fn refuses(&self, setup: &str, line: &str, status: i32, words: &[&str]) {
        let before = self.files();
        let output = self.command(setup, line).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{line}: {message}");
        assert!(
            words.iter().all(|word| message.contains(word)),
            "{line}: `{message}` lacks one of {words:?}"
        );
        assert_eq!((self.files(), output.stdout.len()), (before, 0));
    }
}

/// The header that NumPy writes.
pub fn dict(descr: &str, fortran_order: bool, shape: &str) -> String {
    format!(
        "{{'descr': '{descr}', 'fortran_order': {}, 'shape': {shape}, }}",
        if fortran_order { "True" } else { "False" }
    )
}

/// The data is left unaligned, as a reader must not rely on the padding.
pub fn npy(version: u8, dict: &str, data: &[u8]) -> Vec<u8> {
    let length = (dict.len() as u32 + 1).to_le_bytes();
    [
        b"\x93NUMPY",
        &[version, 0][..],
        &length[..if version == 1 { 2 } else { 4 }],
        dict.as_bytes(),
        b"\n",
        data,
    ]
    .concat()
}
