//! Tensors go from the device and the host into a file. `checkpoint_files` has the rest of that file.

use std::path::Path;
use std::time::Duration;

use gpuferry::ElementType::{F32, U16};
use gpuferry::{Checkpoint, Device, DeviceBuffer, Error, RawArray, Result, Stream};
use safetensors::SafeTensors;

use crate::rig::{
    Context, Gate, KIB, MIB, Rig, assert_error, assert_same, block_on, is_alone, is_serialized,
    random, tripled,
};
use crate::saved_model::read;

crate::cases![
    tensors_of_any_size_and_place_are_saved_aligned,
    strided_swapped_and_converted_arrays_are_saved_in_row_major_order,
    the_file_has_the_values_as_of_the_call,
    saves_to_one_path_land_in_order,
    a_snapshot_takes_device_memory_only_until_it_is_written,
    without_room_for_a_snapshot_the_call_writes_the_file,
    a_save_from_within_an_earlier_one_stays,
    a_failure_leaves_the_earlier_file,
    an_exit_waits_for_pending_saves,
];

type Save = fn(Checkpoint<'_>, &Path) -> Result<()>;

const WAYS: [Save; 3] = [
    |checkpoint, path| checkpoint.save(path),
    |checkpoint, path| block_on(checkpoint.save_async(path)?),
    |mut checkpoint, path| {
        checkpoint.snapshot_on_host(true);
        checkpoint.save_async(path)?.wait()
    },
];

fn of<'a>(values: &'a DeviceBuffer<u32>, stream: &'a Stream) -> Result<Checkpoint<'a>> {
    let mut checkpoint = Checkpoint::new();
    checkpoint.add("values", &[values.len()], values, stream)?;
    Ok(checkpoint)
}

#[track_caller]
fn assert_holds(path: &Path, values: &[u32]) {
    assert_same(&read(path, "values"), bytemuck::cast_slice(values));
}

fn tensors_of_any_size_and_place_are_saved_aligned(rig: &Rig) -> Result<()> {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (path, values) = (folder.path().join("saved"), random::<u8>(18 * MIB, 1));
    // The checkpoint is larger than this one's budget, and so is the buffer that it would pin.
    let other = rig.open(Device::builder().pinned_budget(4 * MIB))?.stream()?;
    let on_device = [(rig.stream.upload(&values)?, &rig.stream), (other.upload(&values)?, &other)];
    for (way, save) in WAYS.into_iter().enumerate() {
        let (mut checkpoint, mut expected) = (Checkpoint::new(), Vec::new());
        for at in 0..300 {
            let (size, dtype) = [(1, "U8"), (2, "BF16"), (4, "F32"), (8, "C64")][rng.usize(..4)];
            let shape = match at {
                0 => vec![1, 17 * MIB / size + 1],
                1..9 => [vec![], vec![3, 0, 5]][at % 2].clone(),
                _ => vec![rng.usize(1..30), rng.usize(1..30)],
            };
            let (start, side) = (8 * rng.usize(..999), on_device.get((at + way) % 3));
            let array = match side {
                Some((buffer, _)) => {
                    RawArray::on_device(buffer.device_ptr() as usize + start, &shape, size)
                }
                None => RawArray::on_host(values[start..].as_ptr() as usize, &shape, size),
            };
            let name = format!("{at} \"é\n/");
            // SAFETY: the memory outlives the save, and nothing writes it.
            unsafe { checkpoint.add_raw(&name, dtype, &array, side.map(|side| side.1)) }?;
            expected.push((name, dtype, size, shape, start..start + array.bytes()));
        }
        save(checkpoint, &path)?;
        let file = std::fs::read(&path).unwrap();
        let saved = SafeTensors::deserialize(&file).unwrap();
        assert_eq!(saved.len(), expected.len());
        for (name, dtype, size, shape, range) in expected {
            let (tensor, _context) = (saved.tensor(&name).unwrap(), Context(name));
            assert_eq!((&*tensor.dtype().to_string(), tensor.shape()), (dtype, &*shape));
            assert_eq!((tensor.data().as_ptr().addr() - file.as_ptr().addr()) % size, 0);
            assert_same(tensor.data(), &values[range]);
        }
    }
    Ok(())
}

fn strided_swapped_and_converted_arrays_are_saved_in_row_major_order(rig: &Rig) -> Result<()> {
    // As floats, it takes more than one buffer.
    let (rows, columns, folder) = (2100, 2001, tempfile::tempdir().unwrap());
    let (path, values) = (folder.path().join("saved"), random::<u16>(rows * columns, 1));
    let buffer = rig.stream.upload(&values)?;
    let last_column = 2 * (columns - 1);
    let arrays = [
        RawArray::on_host(values.as_ptr() as usize + last_column, &[columns, rows], 2),
        RawArray::on_device(buffer.device_ptr() as usize + last_column, &[columns, rows], 2),
    ];
    let turned = (0..columns).rev().flat_map(|column| values[column..].iter().step_by(columns));
    let swapped = Vec::from_iter(turned.clone().map(|value| value.swap_bytes()));
    let floats = Vec::from_iter(turned.map(|&value| f32::from(value)));
    for (save, array) in WAYS.iter().flat_map(|save| arrays.iter().map(move |array| (save, array)))
    {
        let array = array.clone().with_byte_strides(&[-2, 2 * columns as isize])?;
        let (mut checkpoint, stream) = (Checkpoint::new(), Some(&rig.stream));
        // SAFETY: the memory outlives the save, and nothing writes it.
        unsafe {
            checkpoint.add_raw("swapped", "U16", &array.clone().byte_swapped(2)?, stream)?;
            checkpoint.add_raw("floats", "F32", &array.converted(U16, F32)?, stream)?;
        }
        save(checkpoint, &path)?;
        assert_same(&read(&path, "swapped"), bytemuck::cast_slice(&swapped));
        assert_same(&read(&path, "floats"), bytemuck::cast_slice(&floats));
    }
    Ok(())
}

fn the_file_has_the_values_as_of_the_call(rig: &Rig) -> Result<()> {
    let (folder, other) = (tempfile::tempdir().unwrap(), rig.device.stream()?);
    let path = folder.path().join("saved");
    for len in [KIB, 5 * MIB] {
        let (values, mut step) = (random::<u32>(len, 1), [7u64]);
        let (mut buffer, gate) = (rig.stream.upload(&values)?, rig.gate(&rig.stream)?);
        rig.launch_affine(&other, buffer.as_view_mut(), 3, 0)?;
        let mut checkpoint = of(&buffer, &rig.stream)?;
        checkpoint.add_host("step", &[], &step)?;
        let saving = checkpoint.save_async(&path)?;
        other.fill(&mut buffer, 0)?;
        step[0] += 1;
        assert!(!saving.wait_timeout(Duration::from_millis(5))? || is_serialized());
        gate.open();
        saving.wait()?;
        assert_holds(&path, &tripled(&values));
        assert_eq!(read(&path, "step"), (step[0] - 1).to_le_bytes());
    }
    let mut buffer = rig.device.zeros(KIB)?;
    for (value, save) in (1..).zip(WAYS) {
        rig.delay(&other)?;
        other.fill(&mut buffer, value)?;
        save(of(&buffer, &rig.device.per_thread_stream())?, &path)?;
        assert_holds(&path, &[value; KIB]);
    }
    Ok(())
}

fn saves_to_one_path_land_in_order(rig: &Rig) -> Result<()> {
    let (folder, other) = (tempfile::tempdir().unwrap(), rig.device.stream()?);
    let [path, link] = ["saved", "link"].map(|name| folder.path().join(name));
    std::os::unix::fs::symlink(&path, &link).unwrap();
    let (first, second) = (rig.stream.upload(&[1])?, rig.stream.upload(&[2])?);
    for save in WAYS {
        rig.delay(&rig.stream)?;
        let earlier = of(&first, &rig.stream)?.save_async(&link)?;
        save(of(&second, &other)?, &path)?;
        assert!(earlier.is_complete()?);
        assert_holds(&path, &[2]);
    }
    Ok(())
}

/// As from the handler of a signal that announces the end.
fn a_save_from_within_an_earlier_one_stays(rig: &Rig) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, first, second) =
        (folder.path().join("saved"), rig.stream.upload(&[1])?, rig.stream.upload(&[2])?);
    for save in WAYS {
        let mut earlier = of(&first, &rig.stream)?;
        earlier.interruptible(|| of(&second, &rig.stream)?.save(&path));
        save(earlier, &path)?;
        assert_holds(&path, &[2]);
    }
    Ok(())
}

fn a_snapshot_takes_device_memory_only_until_it_is_written(rig: &Rig) -> Result<()> {
    let (folder, buffer) = (tempfile::tempdir().unwrap(), rig.device.zeros(MIB)?);
    let (path, in_use) = (folder.path().join("saved"), || rig.device.memory_stats().device_in_use);
    let (before, gate) = (in_use(), rig.gate(&rig.stream)?);
    let saving = of(&buffer, &rig.stream)?.save_async(&path)?;
    assert!(in_use() == before + 4 * MIB || is_serialized());
    gate.open();
    saving.wait()?;
    assert_eq!(rig.device.synchronize().map(|()| in_use())?, before);
    Ok(())
}

fn without_room_for_a_snapshot_the_call_writes_the_file(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    let (folder, values) = (tempfile::tempdir().unwrap(), random::<u32>(12 * MIB, 1));
    let (path, mut checkpoint) = (folder.path().join("saved"), Checkpoint::new());
    Checkpoint::new().save_async(&path)?.wait()?;
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    // SAFETY: the calls read one struct, and the process has no other case.
    unsafe {
        let mapped = pages * libc::sysconf(libc::_SC_PAGESIZE) as u64;
        let limit =
            libc::rlimit { rlim_cur: mapped + 32 * MIB as u64, rlim_max: libc::RLIM_INFINITY };
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
        checkpoint.add_host("values", &[values.len()], &values)?;
        assert!(checkpoint.save_async(&path)?.is_complete()?);
        libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
    }
    assert_holds(&path, &values);
    Ok(())
}

fn a_failure_leaves_the_earlier_file(rig: &Rig) -> Result<()> {
    if !is_alone() {
        return rig.passes_alone(&[]);
    }
    let (folder, large) = (tempfile::tempdir().unwrap(), rig.device.zeros(5 * MIB)?);
    let (path, small) = (folder.path().join("saved"), rig.device.zeros(9)?);
    of(&rig.stream.upload(&[1])?, &rig.stream)?.save(&path)?;

    // However short a save is, it can be interrupted. So can its wait for a stream.
    for (save, is_held) in WAYS.into_iter().flat_map(|save| [(save, false), (save, true)]) {
        let (mut checkpoint, gate) =
            (of(&small, &rig.stream)?, is_held.then(|| rig.gate(&rig.stream)));
        checkpoint.interruptible(|| Err(Error::user("stop")));
        assert!(matches!(save(checkpoint, &path), Err(Error::User(_))));
        gate.transpose()?.map(Gate::open);
    }

    // It stands for a full disk.
    let limit = libc::rlimit { rlim_cur: 17 * MIB as u64, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the calls read one struct, and the process has no other case.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
    }
    for save in WAYS {
        assert_error!(save(of(&large, &rig.stream)?, &path), Io, "saved", "too large");
        assert_error!(save(Checkpoint::new(), &path.join("below")), Io, "no folder");
        assert_error!(save(Checkpoint::new(), folder.path()), Io, "not a regular file");
    }
    assert_holds(&path, &[1]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    Ok(())
}

fn an_exit_waits_for_pending_saves(rig: &Rig) -> Result<()> {
    const PATH: &str = "GPUFERRY_TEST_PATH";
    let values = random::<u32>(MIB, 1);
    if let Some(path) = std::env::var_os(PATH) {
        let buffer = rig.stream.upload(&values)?;
        rig.delay(&rig.stream)?;
        drop(of(&buffer, &rig.stream)?.save_async(path)?);
        std::process::exit(0);
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    let (succeeded, output) = rig.run_alone(&[(PATH, path.to_str().unwrap())]);
    assert!(succeeded, "{output}");
    assert_holds(&path, &values);
    Ok(())
}
