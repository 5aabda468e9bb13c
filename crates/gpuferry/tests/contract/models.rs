//! Tensors go from their files to the device. `model_files` has the finding and the checking of those.

use std::fs::File;

use gpuferry::ElementType::{Bf16, F32, F64, U8, U16};
use gpuferry::{Device, Layout, ModelFiles, RawArray, Result};

use crate::exact_casts::{TYPES, cast};
use crate::rig::{Context, MIB, Rig, assert_error, assert_same};
use crate::saved_model::{Tensor, save};

crate::cases![
    tensors_of_any_size_type_and_alignment_load_from_several_files,
    any_part_loads_as_any_type,
    a_batch_loads_into_strided_memory_after_the_streams_work,
    a_file_that_changes_gives_an_error_and_one_that_is_replaced_its_old_bytes,
    what_cannot_be_loaded_is_refused,
];

fn tensors_of_any_size_type_and_alignment_load_from_several_files(rig: &Rig) -> Result<()> {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let mut tensor = |at: usize| {
        let shape = match at % 200 {
            0 => vec![rng.usize(1..900), 1001],
            1 => vec![],
            2 => vec![3, 0, 5],
            _ => vec![rng.usize(1..3000)],
        };
        Tensor::random(format!("{at} \"é\n/"), TYPES[at % 13], &shape, at as u64)
    };
    let files = [0..500, 500..900].map(|range| Vec::from_iter(range.map(&mut tensor)));
    let open = |at: usize| ModelFiles::open(save(&folder.path().join(at.to_string()), &files[at]));
    let models = [open(0)?, open(1)?];
    let of_file = |at: usize| files[at].iter().map(move |saved| (at, saved));
    let mut wanted = Vec::from_iter(of_file(0).chain(of_file(1)));
    // With a small budget, the model is many times as large as the slots.
    let small = rig.open(Device::builder().pinned_budget(4 * MIB))?.stream()?;
    for stream in [&rig.stream, &small] {
        let stored = wanted.iter().map(|(at, saved)| models[*at].tensor(&saved.name).unwrap());
        for ((buffer, stored), (_, saved)) in
            stream.load(stored.clone())?.iter().zip(stored).zip(&wanted)
        {
            assert_eq!(
                (stored.shape(), stored.element_type()),
                (&saved.shape[..], Some(saved.element))
            );
            assert_same(&stream.download(buffer)?, &saved.bytes);
        }
        rng.shuffle(&mut wanted[400..]);
    }
    Ok(())
}

fn any_part_loads_as_any_type(rig: &Rig) -> Result<()> {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    for case in 0..40 {
        let shape = [[5, 6, 7], [300, 3, 211], [3, 2, 70_001], [40, 5000, 2]][case % 4];
        let (from, _context) = (TYPES[rng.usize(..13)], Context(format!("case {case}")));
        let saved = [Tensor::random("pad", U8, &[case], 0), Tensor::random("w", from, &shape, 1)];
        let model = ModelFiles::open(save(&folder.path().join(case.to_string()), &saved))?;
        let (mut part, mut picked) =
            (model.tensor("w")?.clone(), shape.map(|extent| (0..extent).step_by(1)));
        for axis in (0..3).filter(|_| case % 5 > 0) {
            let start = rng.usize(..=shape[axis] / 2);
            let (range, step) =
                (start..rng.usize(start + 1..=shape[axis]), [1, 1, 1, 2, 1500][rng.usize(..5)]);
            if rng.bool() {
                (part, picked[axis]) =
                    (part.slice(axis, range.clone())?.step(axis, step)?, range.step_by(step));
            }
        }
        let (to, mut expected) =
            (if case % 3 == 0 { from } else { TYPES[rng.usize(..13)] }, Vec::new());
        for (i, j) in picked[0].clone().flat_map(|i| picked[1].clone().map(move |j| (i, j))) {
            for k in picked[2].clone() {
                let (at, mut bits) = (((i * shape[1] + j) * shape[2] + k) * from.bytes(), [0; 8]);
                bits[..from.bytes()].copy_from_slice(&saved[1].bytes[at..][..from.bytes()]);
                expected
                    .extend(&cast(u64::from_le_bytes(bits), from, to).to_le_bytes()[..to.bytes()]);
            }
        }
        let part = part.converted(to)?;
        assert_eq!(
            (part.shape(), part.bytes()),
            (&picked.map(Iterator::count)[..], expected.len())
        );
        assert_same(&rig.stream.download(&rig.stream.load([&part])?[0])?, &expected);
    }
    Ok(())
}

fn a_batch_loads_into_strided_memory_after_the_streams_work(rig: &Rig) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let saved =
        [Tensor::random("small", U16, &[30, 20], 1), Tensor::random("large", U16, &[900, 700], 2)];
    let model = ModelFiles::open(save(&folder.path().join("model"), &saved))?;
    let mut waits = false;
    rig.on_each_kind(|stream| {
        for (stored, saved) in model.tensors().iter().zip(&saved) {
            let [rows, columns] = [saved.shape[0], saved.shape[1]];
            let mut buffer = rig.device.zeros::<u16>(rows * columns)?;
            let place = RawArray::on_device(buffer.device_ptr() as usize, &saved.shape, 2);
            rig.delay(stream)?;
            stream.fill(&mut buffer, 1)?;
            let mut batch = stream.batch();
            // SAFETY: the buffer outlives the batch, and its earlier work is on this stream.
            unsafe {
                batch.copy(&stored.array()?, &place.with_byte_strides(&[2, 2 * rows as isize])?)
            }?;
            if waits {
                batch.run(|| Ok(()))?
            } else {
                batch.run_async(())?.wait()?
            }
            let back =
                stream.download(Layout::contiguous([columns, rows])?.transpose().over(&buffer))?;
            assert_same(bytemuck::cast_slice(&back), &saved.bytes);
        }
        waits = !waits;
        Ok(())
    })
}

fn a_file_that_changes_gives_an_error_and_one_that_is_replaced_its_old_bytes(
    rig: &Rig,
) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    for len in [100, 9 * MIB] {
        let saved = [Tensor::random("w", U8, &[len], 1)];
        for grows_again in [false, true] {
            let file = File::options().write(true).open(save(&path, &saved)).unwrap();
            // The system's clock may not tick between this and the change.
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
            let (model, size) = (ModelFiles::open(&path)?, file.metadata().unwrap().len());
            file.set_len(size - 10)
                .and_then(|()| file.set_len(if grows_again { size } else { size - 10 }))
                .unwrap();
            assert_error!(
                rig.stream.load(model.tensors()),
                InvalidModelFile,
                "model: it has changed"
            );
        }
        let model = ModelFiles::open(save(&path, &saved))?;
        std::fs::rename(save(&folder.path().join("new"), &[]), &path).unwrap();
        assert_same(&rig.stream.download(&rig.stream.load(model.tensors())?[0])?, &saved[0].bytes);
    }
    Ok(())
}

fn what_cannot_be_loaded_is_refused(rig: &Rig) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = ModelFiles::open(save(
        &folder.path().join("model"),
        &[Tensor::random("h.w", F32, &[4, 6], 1)],
    ))?;
    let tensor = model.tensor("h.w")?;
    assert_error!(model.tensor("model.h.w"), MissingTensor, "\"model.h.w\"", "it has \"h.w\"");
    assert_error!(model.tensor("depth.w"), MissingTensor, "choose one of its 1");
    assert_error!(tensor.slice(1, 2..7), InvalidArgument, "h.w", "2..7", "0..6");
    assert_error!(tensor.select(0, usize::MAX), InvalidArgument, "0..4");
    assert_error!(tensor.slice(2, ..), InvalidArgument, "no axis 2");
    assert_error!(tensor.step(0, 0), InvalidArgument, "step");
    assert_eq!(tensor.step(0, usize::MAX)?.converted(F64)?.converted(Bf16)?.bytes(), 12);

    let (array, buffer) = (tensor.array()?, rig.device.zeros::<f32>(24)?);
    // SAFETY: it is refused.
    let into_file = unsafe {
        rig.stream.batch().copy(&array.packed_on_device(buffer.device_ptr() as usize), &array)
    };
    assert_error!(into_file, InvalidLayout, "stored tensor");
    // SAFETY: as above.
    let registered = unsafe { rig.device.register_raw(&array, false, ()) };
    assert_error!(registered, InvalidLayout, "stored tensor");
    assert_error!(array.pack(&[], &mut [0; 96]), InvalidLayout, "stored tensor");
    assert_error!(Layout::of_raw(&array), InvalidLayout, "stored tensor");
    assert_error!(array.take_rows(&[0], &[1]), InvalidLayout, "host memory");
    Ok(())
}
