//! A checkpoint's metadata and structure, and what is refused. `saves` has the tensors' bytes.

use std::path::Path;

use gpuferry::{Checkpoint, Device, Error, ModelFiles, RawArray, Result, Structure};
use serde_json::json;

use crate::rig::{Rig, assert_error};
use crate::saved_model::file_of;

crate::cases![
    a_structure_comes_back_as_it_was,
    a_changed_structure_is_read_or_refused,
    what_cannot_be_saved_is_refused,
];

fn saved(structure: &Structure, path: &Path) -> Result<ModelFiles> {
    let mut checkpoint = Checkpoint::new();
    checkpoint.add_host("w", &[1], &[0u8])?.metadata("note", "\"é\"").structure(structure.clone());
    checkpoint.save(path).and_then(|()| ModelFiles::open(path))
}

fn any(rng: &mut fastrand::Rng, levels: usize) -> Structure {
    let count = rng.usize(..4);
    let untyped = match rng.usize(..if levels == 0 { 7 } else { 14 }) {
        0 => Structure::Null,
        1 => Structure::Bool(rng.bool()),
        2 => Structure::Integer(rng.i64(..)),
        3 => Structure::Float(f64::from_bits(rng.u64(..) >> 2)),
        4 => Structure::Float([f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -0.0][count]),
        5 => Structure::Text((0..count).map(|_| rng.char(..)).collect()),
        6 => Structure::Tensor("w".into()),
        7..10 => Structure::List((0..count).map(|_| any(rng, levels - 1)).collect()),
        _ => Structure::Map((0..count).map(|_| (any(rng, 0), any(rng, levels - 1))).collect()),
    };
    if rng.u8(..4) == 0 { Structure::Typed("tuple".into(), untyped.into()) } else { untyped }
}

/// Each level takes as many of JSON's as one can.
fn nested(levels: usize) -> Structure {
    let typed = |value: Structure| Structure::Typed("type".into(), value.into());
    let wrap = |inner, _| typed(Structure::Map(vec![(Structure::Null, inner)]));
    (0..levels).fold(typed(Structure::Float(1.0)), wrap)
}

fn a_structure_comes_back_as_it_was(_: &Rig) -> Result<()> {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let path = folder.path().join("saved");
    let many = Structure::List((0..500).map(|_| any(&mut rng, 4)).collect());
    for structure in [many, nested(Structure::MAX_DEPTH)] {
        let model = saved(&structure, &path)?;
        // This form tells the zeros apart, and makes NaN equal to itself.
        assert_eq!(format!("{:?}", model.structure()?.unwrap()), format!("{structure:?}"));
        assert_eq!(model.metadata()["note"], "\"é\"");
    }
    Checkpoint::new().save(&path)?;
    let plain = ModelFiles::open(&path)?;
    assert!(plain.structure()?.is_none() && plain.metadata().is_empty());
    Ok(())
}

fn a_changed_structure_is_read_or_refused(_: &Rig) -> Result<()> {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let path = folder.path().join("saved");
    let read = |version: &str, text: &str| {
        let metadata =
            json!({"gpuferry.checkpoint.version": version, "gpuferry.checkpoint.structure": text});
        let tensor = json!({"dtype": "U8", "shape": [], "data_offsets": [0, 1]});
        let header = json!({"__metadata__": metadata, "w": tensor}).to_string();
        std::fs::write(&path, file_of(&header, &[0])).unwrap();
        ModelFiles::open(&path)?.structure()
    };
    assert_error!(read("2", "[]"), InvalidModelFile, "saved", "version \"2\"", "update");
    for levels in [41, 100_000] {
        let text = "[".repeat(levels) + &"]".repeat(levels);
        assert_error!(read("1", &text), InvalidModelFile, "more than 40 levels");
    }
    assert_error!(read("1", r#"{"tensor":"v"}"#), InvalidModelFile, "\"v\", which is missing");
    for text in
        [r#"{"map":[1]}"#, r#"{"float":1}"#, "1.5", "{}", r#"{"type":"t"}"#, r#"{"map":[],"a":1}"#]
    {
        assert_error!(read("1", text), InvalidModelFile, "no known kind");
    }
    let valid = r#"{"map":[1,{"type":"t","value":[{"float":"-1e3"},null]},"k",{"tensor":"w"}]}"#;
    let (cases, mut accepted) =
        (std::env::var("PROPTEST_CASES").map_or(1000, |n| n.parse().unwrap()), 0);
    for _ in 0..cases {
        let [from, to] = [(); 2].map(|()| rng.usize(..valid.len()));
        let (mut text, piece) = (valid.to_owned(), &valid[from..rng.usize(from..valid.len())]);
        text.replace_range(to..valid.len().min(to + rng.usize(..3)), piece);
        match read("1", &text) {
            Ok(structure) => accepted += usize::from(structure.is_some()),
            Err(error) => assert!(matches!(error, Error::InvalidModelFile { .. }), "{text}"),
        }
    }
    assert!(accepted > 0);
    Ok(())
}

fn what_cannot_be_saved_is_refused(rig: &Rig) -> Result<()> {
    let (folder, buffer) = (tempfile::tempdir().unwrap(), rig.device.zeros::<f32>(6)?);
    let (path, mut checkpoint) = (folder.path().join("saved"), Checkpoint::new());
    let stream = &rig.stream;
    checkpoint.add("w", &[2, 3], &buffer, stream)?;
    assert_error!(checkpoint.add("w", &[6], &buffer, stream), InvalidArgument, "\"w\"", "already");
    assert_error!(checkpoint.add("v", &[7], &buffer, stream), InvalidArgument, "6 elements", "[7]");
    assert_error!(checkpoint.add_host("__metadata__", &[], &[0]), InvalidArgument, "another");
    assert_error!(checkpoint.add_host("v", &[1; 65], &[0]), InvalidArgument, "65 axes");
    assert_error!(
        checkpoint.add_host::<u8>("v", &[1 << 62, 0, 9], &[]),
        InvalidArgument,
        "overflows"
    );
    let array = RawArray::on_device(buffer.device_ptr() as usize, &[6], 4);
    let rows = RawArray::on_host(8, &[6], 4).take_rows(&[0], &[1])?;
    // SAFETY: none of them is accepted.
    unsafe {
        assert_error!(checkpoint.add_raw("v", "F32", &array, None), InvalidArgument, "stream");
        assert_error!(checkpoint.add_raw("v", "F32", &rows, None), InvalidArgument, "take_rows");
        for dtype in ["F16", "float32"] {
            assert_error!(
                checkpoint.add_raw("v", dtype, &array, Some(stream)),
                InvalidArgument,
                dtype
            );
        }
    }
    checkpoint.metadata("gpuferry.checkpoint.version", "1");
    assert_error!(checkpoint.save(&path), InvalidArgument, "leave it out");

    let (other, mut checkpoint) = (Device::cpu()?.stream()?, Checkpoint::new());
    checkpoint.add("w", &[6], &buffer, &other)?;
    assert_error!(checkpoint.save_async(&path), WrongDevice);
    let mut checkpoint = Checkpoint::new();
    checkpoint.metadata("long", " ".repeat(100_000_000));
    assert_error!(checkpoint.save(&path), InvalidArgument, "100 MB");

    assert_error!(saved(&nested(Structure::MAX_DEPTH + 1), &path), InvalidArgument, "40 levels");
    assert_error!(saved(&Structure::Tensor("v".into()), &path), InvalidArgument, "missing");
    assert_error!(
        saved(&Structure::Typed("t".into(), nested(0).into()), &path),
        InvalidArgument,
        "second"
    );
    assert!(!path.exists());
    Ok(())
}
