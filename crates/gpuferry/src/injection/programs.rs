//! Programs that use each kind of call, and check their bytes. Each calls `step` where a user's code runs.

use crate::{
    AddKernel, Checkpoint, Converted, CopyFuture, CopyKernel, Device, FramePipeline, Gather,
    Layout, ModelFiles, Pipeline, Priority, RawArray, Result, RouteChoice, Scatter,
};

/// With the budget that the tests give, staging takes five slots for this many words.
const LEN: usize = 80_000;

pub(super) type Program = fn(&Device, &dyn Fn()) -> Result<()>;

pub(super) const PROGRAMS: [(&str, Program); 14] = [
    ("blocking", blocking),
    ("shaped", shaped),
    ("converted", converted),
    ("scoped", scoped),
    ("sliced", sliced),
    ("handed over", handed_over),
    ("futures", futures),
    ("abandoned", abandoned),
    ("batch", batch),
    ("saves", saves),
    ("events", events),
    ("pipeline", pipeline),
    ("frames", frames),
    ("traced", |device, step| {
        let recording = device.start_trace("faulty")?;
        pipeline(device, step).and(recording.finish().map(drop))
    }),
];

fn words(len: usize) -> Vec<u32> {
    (1..=len as u32).collect()
}

fn blocking(device: &Device, _: &dyn Fn()) -> Result<()> {
    let values = words(LEN);
    let stream = device.stream_builder().route(RouteChoice::Staged).blocking(true).build()?;
    let (uploaded, mut copied) = (stream.upload(&values)?, device.zeros(LEN)?);
    stream.copy(&uploaded, &mut copied)?;
    assert!(stream.download(&copied)? == values);
    let small = device.stream()?;
    // These take one slice each.
    assert_eq!(stream.download(&stream.upload(&values[..9])?)?, values[..9]);
    assert_eq!(small.download(&small.upload(&values[..9])?)?, values[..9]);
    Ok(())
}

fn shaped(device: &Device, _: &dyn Fn()) -> Result<()> {
    let (values, turned) = (words(LEN), Layout::contiguous([400, 200])?.transpose());
    let (stream, mut buffer) =
        (device.stream_builder().route(RouteChoice::Repacked).build()?, device.zeros(LEN)?);
    for source in [&values[..], &device.pinned_from(&values)?] {
        let mut back = vec![0; LEN];
        stream.copy(turned.over(source), &mut buffer)?;
        stream.copy(&buffer, turned.over(&mut back))?;
        assert!(back == values);
    }
    let mut back = vec![0; LEN];
    stream.copy(Gather::new(values.chunks(999)), &mut buffer)?;
    stream.copy(&buffer, Scatter::new(back.chunks_mut(777)))?;
    assert!(back == values);
    Ok(())
}

fn converted(device: &Device, _: &dyn Fn()) -> Result<()> {
    let (values, layout, stream) = (words(LEN), Layout::contiguous([400, 200])?, device.stream()?);
    let (ids, mut wide) = (Vec::from_iter((0..400).rev()), device.zeros::<f64>(LEN)?);
    let (mut pinned, mut back) = (device.pinned_zeros::<u32>(LEN)?, vec![0u32; LEN]);
    stream.copy(Converted::new(layout.over(&values).take_rows(&ids)?), &mut wide)?;
    stream.copy(&wide, Converted::new(&mut pinned))?;
    stream.copy(Converted::new(&pinned), &mut wide)?;
    stream.copy(&wide, Converted::new(layout.over(&mut back).take_rows(&ids)?))?;
    assert!(back == values);
    Ok(())
}

fn scoped(device: &Device, step: &dyn Fn()) -> Result<()> {
    let (values, mut back, mut buffer) =
        (words(LEN), device.pinned_zeros(LEN)?, device.zeros(LEN)?);
    let (first, second) = (device.stream()?, device.stream()?);
    first.scope(|s| {
        s.copy(s.register(&values)?, &mut buffer)?;
        step();
        s.on(&second).copy(&buffer, &s.lend(&mut back))?;
        step();
        Ok(())
    })?;
    assert!(*back == values);
    Ok(())
}

/// An urgent stream makes the bulk copy take turns with a second stream.
fn sliced(device: &Device, step: &dyn Fn()) -> Result<()> {
    let (_urgent, stream) =
        (device.stream_builder().priority(Priority::High).build()?, device.stream()?);
    let (mut values, mut buffer) = (device.pinned_zeros::<u8>(17 << 20)?, device.zeros(17 << 20)?);
    values[(17 << 20) - 1] = 7;
    stream.scope(|s| s.copy(&values, &mut buffer).map(|_| step()))?;
    assert_eq!(stream.download(buffer.slice((17 << 20) - 1..)?)?, [7]);
    Ok(())
}

fn handed_over(device: &Device, _: &dyn Fn()) -> Result<()> {
    let (stream, mut buffer) = (device.stream()?, device.zeros(LEN)?);
    drop(stream.start_upload(device.register(words(LEN))?, &mut buffer)?);
    let download = stream.start_download(&buffer, device.pinned_zeros(LEN)?)?;
    download.is_complete()?;
    assert!(*download.wait()? == words(LEN));
    Ok(())
}

/// With a waiting thread, with the progress thread alone, through scratch memory, and pinned.
fn futures(device: &Device, _: &dyn Fn()) -> Result<()> {
    let (stream, turned) = (device.stream()?, Layout::contiguous([400, 200])?.transpose());
    let repacking = device.stream_builder().route(RouteChoice::Repacked).build()?;
    let upload = repacking.upload_async(turned.over(words(LEN)))?;
    let (_, buffer) = upload.wait()?;
    let (buffer, back) = unattended(repacking.copy_async(buffer, turned.over(vec![0; LEN]))?)?;
    assert!(back.into_inner() == words(LEN));
    let (_, buffer) = unattended(stream.copy_async(device.pinned_from(&words(LEN))?, buffer)?)?;
    assert!(stream.download_async(buffer)?.wait()?.1 == words(LEN));
    Ok(())
}

fn unattended<B>(future: CopyFuture<B>) -> Result<B> {
    while let Ok(false) = future.is_complete() {
        std::thread::yield_now();
    }
    Ok(future.wait()?)
}

fn abandoned(device: &Device, _: &dyn Fn()) -> Result<()> {
    let stream = device.stream()?;
    drop(stream.upload_async(words(LEN))?);
    drop(stream.download_async(device.zeros::<u32>(LEN)?)?);
    device.synchronize()
}

/// Small arrays travel together both ways, beside one that is pinned.
fn batch(device: &Device, _: &dyn Fn()) -> Result<()> {
    let (values, stream) = (words(LEN), device.stream()?);
    let (mut back, mut pinned) = (vec![0u32; LEN], device.pinned_zeros::<u32>(LEN)?);
    let array = |part: &[u32]| RawArray::on_host(part.as_ptr() as usize, &[part.len()], 4);
    let (mut up, mut down) = (stream.batch(), stream.batch());
    let sources = Vec::from_iter(values.chunks(9999).chain([&values[..]]).map(array));
    // SAFETY: nothing else touches the arrays until the batches have ended, as each has on return.
    unsafe {
        let places = up.copy_to_new(&sources)?;
        up.run(|| Ok(()))?;
        let parts = back.chunks_mut(9999).chain([&mut pinned[..]]);
        for ((buffer, offset), part) in places.iter().zip(parts) {
            let to = RawArray::on_host(part.as_mut_ptr() as usize, &[part.len()], 4);
            down.copy(&to.packed_on_device(buffer.device_ptr() as usize + offset), &to)?;
        }
        down.run_async(places)?.wait()?;
    }
    assert!(back == values && *pinned == values);
    Ok(())
}

fn saves(device: &Device, _: &dyn Fn()) -> Result<()> {
    let (values, stream, folder) = (words(999), device.stream()?, tempfile::tempdir().unwrap());
    let (buffer, path) = (stream.upload(&values)?, folder.path().join("saved"));
    let mut checkpoint = Checkpoint::new();
    checkpoint.add("values", &[999], &buffer, &stream)?;
    let saved = checkpoint.save_async(&path).and_then(|saving| saving.wait());
    assert_eq!(path.exists(), saved.is_ok());
    let loaded = stream.load(saved.and_then(|()| ModelFiles::open(&path))?.tensors())?;
    assert!(stream.download(loaded[0].cast::<u32>()?)? == values);
    Ok(())
}

fn events(device: &Device, step: &dyn Fn()) -> Result<()> {
    let (first, second, mut buffer) =
        (device.stream()?, device.stream()?, device.zeros::<[u8; 3]>(5)?);
    let start = first.record()?;
    first.fill(&mut buffer, [1, 2, 3])?;
    first.callback(|| ())?;
    second.wait_event(&first.record()?)?;
    second.with_raw(|raw| raw.read(&buffer).map(|_| step()))?;
    device.record()?.elapsed_since(&start)?;
    second.is_idle()?;
    assert_eq!(second.download(&buffer)?, [[1, 2, 3]; 5]);
    device.free_memory().and_then(|_| device.trim())
}

/// It has a staged and a pinned operand in each direction.
fn pipeline(device: &Device, step: &dyn Fn()) -> Result<()> {
    let (values, add) = (words(LEN), AddKernel::<u32>::new(device)?);
    let (pinned, mut kept, mut sums) =
        (device.pinned_from(&values)?, device.pinned_from(&values)?, vec![0u32; LEN]);
    let pipeline =
        Pipeline::new(device).input(&values).input(&pinned).output(&mut sums).in_place(&mut kept);
    pipeline.chunk_rows(LEN / 4).depth(3).run(|chunk| add.launch(chunk).map(|()| step()))?;
    assert!(sums.iter().zip(&values).all(|(sum, value)| *sum == 2 * value) && *kept == values);
    Ok(())
}

fn frames(device: &Device, step: &dyn Fn()) -> Result<()> {
    let (copy, frames) = (CopyKernel::new(device)?, (1..=4).map(|frame| words(frame * LEN / 8)));
    let deliver = |frame: Vec<u32>, result: &[u32]| {
        assert!(frame == result);
        step();
        Ok(())
    };
    let compute = |chunk: &crate::Chunk<'_>| copy.launch(chunk).map(|()| step());
    FramePipeline::new(device).depth(2).run(frames.inspect(|_| step()), compute, deliver).map(drop)
}
