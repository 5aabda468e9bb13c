//! Finding a model's files, and refusing bad ones.

use std::fs::{create_dir_all, write};
use std::os::unix::fs::symlink;
use std::path::Path;

use gpuferry::ElementType::U8;
use gpuferry::{Error, ModelFiles, Result};

use crate::rig::{Context, Rig, assert_error};
use crate::saved_model::{Tensor, file_of, save};

crate::cases![
    a_model_is_found_in_a_folder_and_in_hugging_faces_cache,
    a_wrong_index_or_folder_is_refused_with_its_cause,
    a_bad_file_is_refused_with_its_cause,
    a_changed_header_loads_or_is_refused,
];

const INDEX: &str = "model.safetensors.index.json";

fn shard(path: &Path, names: &[&str]) {
    save(path, &Vec::from_iter(names.iter().map(|name| Tensor::random(name, U8, &[3], 1))));
}

fn names(path: &Path) -> Result<Vec<String>> {
    Ok(ModelFiles::open(path)?.tensors().iter().map(|tensor| tensor.name().into()).collect())
}

fn a_model_is_found_in_a_folder_and_in_hugging_faces_cache(_: &Rig) -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let at = |name: &str| cache.path().join(name);
    for folder in ["blobs", "refs", "snapshots/old", "snapshots/new"] {
        create_dir_all(at(folder)).unwrap();
    }
    shard(&at("blobs/1"), &["z", "a", "stale"]);
    shard(&at("blobs/2"), &["stale", "m"]);
    let index = "\u{feff}{\"weight_map\": {\"a\": \"1.safetensors\", \"z\": \"1.safetensors\",\r\n\"m\": \"./2.safetensors\"}}\r\n";
    write(at("blobs/3"), index).unwrap();
    for (blob, link) in [
        (1, "new/1.safetensors"),
        (2, "new/2.safetensors"),
        (3, "new/x.safetensors.index.json"),
        (2, "old/w.safetensors"),
    ] {
        symlink(format!("../../blobs/{blob}"), at("snapshots").join(link)).unwrap();
    }
    write(at("snapshots/old/._w.safetensors"), "").unwrap();
    assert_error!(names(cache.path()), InvalidModelFile, "2 revisions");
    write(at("refs/main"), "new\n").unwrap();
    for path in ["", "snapshots/new/", "snapshots/new/x.safetensors.index.json"] {
        assert_eq!(names(&at(path))?, ["m", "z", "a"]);
    }
    assert_eq!(names(&at("snapshots/old"))?, ["stale", "m"]);
    std::fs::remove_dir_all(at("snapshots"))
        .and_then(|()| create_dir_all(at("snapshots")))
        .unwrap();
    assert_error!(names(cache.path()), InvalidModelFile, "empty");
    Ok(())
}

fn a_wrong_index_or_folder_is_refused_with_its_cause(_: &Rig) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (at, open) = (|name: &str| folder.path().join(name), || ModelFiles::open(&folder));
    assert_error!(ModelFiles::open(at("nothing")), Unreadable, "nothing");
    assert_error!(ModelFiles::open("/dev/null"), InvalidModelFile, "regular");
    assert_error!(open(), InvalidModelFile, "no .safetensors file");
    write(at("pytorch_model.bin"), "").unwrap();
    assert_error!(open(), InvalidModelFile, "pytorch_model.bin", "pickle");
    shard(&at("m-00001-of-00002.safetensors"), &["a"]);
    assert_error!(open(), InvalidModelFile, "no index");
    write(at("m.safetensors.index.fp16.json"), "").unwrap();
    assert_error!(open(), InvalidModelFile, "variant", "m.safetensors.index.fp16.json");
    shard(&at("b.safetensors"), &["b"]);
    assert_error!(open(), InvalidModelFile, "several models");
    let outside = at("b.safetensors");
    for (tensor, shard, cause) in [
        ("b", "c.safetensors", "is missing"),
        ("c", "b.safetensors", "doesn't hold it"),
        ("b", "../b.safetensors", "outside"),
        ("b", outside.to_str().unwrap(), "outside"),
    ] {
        write(at(INDEX), format!(r#"{{"weight_map": {{"{tensor}": "{shard}"}}}}"#)).unwrap();
        assert_error!(
            open(),
            InvalidModelFile,
            INDEX,
            &format!("tensor \"{tensor}\""),
            shard,
            cause
        );
    }
    for (text, cause) in [("{}", "weight_map"), ("version https://git-lfs.github.com", "LFS")] {
        write(at(INDEX), text).unwrap();
        assert_error!(open(), InvalidModelFile, INDEX, cause);
    }
    Ok(())
}

fn entry(name: &str, dtype: &str, shape: &str, offsets: &str) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
}

fn a_bad_file_is_refused_with_its_cause(_: &Rig) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.safetensors");
    let with =
        |other: String| file_of(&format!("{{{},{other}}}", entry("a", "U8", "4", "0,4")), &[0; 12]);
    let b = |dtype, shape: &str, offsets| with(entry("b", dtype, shape, offsets));
    let cases: [(Vec<u8>, &[&str]); _] = [
        (vec![], &["0 bytes", "cut short"]),
        (b("U8", "4", "4,8")[..20].into(), &["header has", "cut short"]),
        (b("U8", "9", "4,13"), &["\"b\"", "13", "cut short"]),
        (b("U8", "4", "3,7"), &["\"b\"", "overlaps \"a\""]),
        (b("U8", "4", "8,12"), &["\"b\"", "4 bytes before it"]),
        (b("U8", "5", "4,9"), &["3 bytes after its last tensor"]),
        (b("U8", "4", "8,4"), &["\"b\"", "8 and 4"]),
        (b("F32", "4", "4,8"), &["\"b\"", "16 bytes"]),
        (b("F4", "3", "4,5"), &["\"b\"", "1.5 bytes"]),
        (b("U8", "4294967296,0,4294967296", "4,4"), &["\"b\"", "overflows"]),
        (b("U8", "4", "4,99999999999999999999"), &["\"b\"", "not valid"]),
        (b("U8", &["1"; 65].join(","), "4,5"), &["\"b\"", "65 axes"]),
        (b("F7", "4", "4,8"), &["\"b\"", "\"F7\" is unknown"]),
        (with(entry("a", "U8", "4", "4,8")), &["\"a\"", "twice"]),
        (
            with(format!(
                r#""__metadata__":{{"k":{}{}}}"#,
                "[".repeat(100_000),
                "]".repeat(100_000)
            )),
            &["metadata"],
        ),
        (file_of("[1]", &[]), &["no JSON object"]),
        (100_000_001u64.to_le_bytes().into(), &["100000001", "100 MB"]),
        (b"version https://git-lfs.github.com/spec/v1".into(), &["git lfs pull"]),
        (b"\x80\x04\x95\x0b\0\0\0\0\0\0\0}".into(), &["pickle"]),
        (b"\x80\x02}q\0.".into(), &["pickle"]),
        (b"PK\x03\x04\0\0\x08\x08\0\0".into(), &["torch.save"]),
        (b"PK\x03\x04\0\0\0\0\0\0".into(), &["torch.save"]),
        ([&b"\x1f\x8b\x08"[..], &vec![0; 600_000]].concat(), &["unpack"]),
        (b"\n<!DOCTYPE html>".into(), &["web page"]),
    ];
    for (bytes, words) in cases {
        write(&path, bytes).unwrap();
        let error = ModelFiles::open(&path).unwrap_err();
        let has = |word: &&str| error.to_string().contains(word);
        assert!(
            matches!(error, Error::InvalidModelFile { .. }) && has(&"bad.safetensors"),
            "{error}"
        );
        assert!(words.iter().all(has), "{error} lacks {words:?}");
    }
    // This header's length begins as a pickle does.
    write(&path, file_of(&format!("{:640}", r#"{"__metadata__":{"k":"v"}}"#), &[])).unwrap();
    assert_eq!(ModelFiles::open(&path)?.metadata()["k"], "v");
    Ok(())
}

fn a_changed_header_loads_or_is_refused(rig: &Rig) -> Result<()> {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let entries =
        [("a", "F32", "2,3", "0,24"), ("b", "F4", "2,4", "24,28"), ("c", "I8", "0,7", "28,28")];
    let entries = entries.map(|(name, dtype, shape, offsets)| entry(name, dtype, shape, offsets));
    let (path, mut opened) = (folder.path().join("model"), 0);
    let cases = std::env::var("PROPTEST_CASES").map_or(1500, |cases| cases.parse().unwrap());
    for _ in 0..cases {
        let mut header = format!("{{{}}}", entries.join(","));
        for _ in 0..rng.usize(1..3) {
            let digits = Vec::from_iter(
                header.match_indices(|each: char| each.is_ascii_digit()).map(|(at, _)| at),
            );
            let at = if rng.u8(..4) == 0 {
                rng.usize(..header.len())
            } else {
                digits[rng.usize(..digits.len())]
            };
            let texts = [
                "",
                "0",
                "1",
                "4",
                "8",
                "-1",
                "1,1",
                "2305843009213693951",
                "18446744073709551615",
                "[",
                "\"",
                "\\u0000",
            ];
            header.replace_range(at..=at, texts[rng.usize(..texts.len())]);
        }
        write(&path, file_of(&header, &[7; 28])).unwrap();
        let _context = Context(header);
        match ModelFiles::open(&path) {
            Err(error) => assert!(matches!(error, Error::InvalidModelFile { .. }), "{error}"),
            Ok(model) => {
                for (buffer, tensor) in
                    rig.stream.load(model.tensors())?.iter().zip(model.tensors())
                {
                    assert_eq!(rig.stream.download(buffer)?, vec![7; tensor.bytes()]);
                }
                opened += 1;
            }
        }
    }
    assert!(opened > cases / 100, "{opened}");
    Ok(())
}
