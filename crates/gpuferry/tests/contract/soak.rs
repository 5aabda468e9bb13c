//! Eight threads mix every kind of transfer. `GPUFERRY_TEST_SOAK` gives the seconds.

use std::time::{Duration, Instant};

use fastrand::Rng;
use gpuferry::{Device, Gather, Layout, Pipeline, Priority, Result, Scatter, Stream};

use crate::rig::{MIB, Rig, assert_same, block_on, random, tripled};

crate::cases![eight_threads_keep_every_byte_and_no_memory];

const THREADS: usize = 8;
const ROUNDS: u32 = 10;
/// What the allocators may keep or return from one round to the next.
const SLACK: usize = 64 * MIB;

fn eight_threads_keep_every_byte_and_no_memory(rig: &Rig) -> Result<()> {
    let seconds = std::env::var("GPUFERRY_TEST_SOAK").ok().map(|text| text.parse::<u64>().unwrap());
    let rig = &rig.reopen(Device::builder().pinned_budget(1024 * MIB))?;
    if seconds.is_some() {
        stop_malloc_hoarding();
    }
    let data = random::<u32>(if rig.on_gpu() || seconds.is_some() { 16 * MIB } else { MIB }, 1);
    let mut levels = Vec::new();
    for round in 0..ROUNDS {
        let end = Instant::now() + Duration::from_secs(seconds.unwrap_or(2)) / ROUNDS;
        let work = |thread: usize| {
            let (mut rng, mut done) =
                (Rng::with_seed(u64::from(round) << 8 | thread as u64), [0, 0]);
            while done[0] == 0 || Instant::now() < end {
                done = [done[0] + 1, done[1] + 4 * transfer(rig, &data, &mut rng).unwrap()];
            }
            done
        };
        let done = std::thread::scope(|scope| {
            let threads: [_; THREADS] =
                std::array::from_fn(|thread| scope.spawn(move || work(thread)));
            threads
                .map(|thread| thread.join().unwrap())
                .iter()
                .fold([0, 0], |sum, done| [sum[0] + done[0], sum[1] + done[1]])
        });
        rig.device.synchronize()?;
        let stats = rig.device.memory_stats();
        assert_eq!([stats.device_in_use, stats.pinned_in_use, stats.staging_refusals], [0; 3]);
        assert!(stats.pinned_idle + stats.staging_reserved <= stats.pinned_budget);
        // The pools fill up to their limits, so they are left out. No trim hides what else stays.
        let host = resident_bytes() - stats.pinned_idle - stats.staging_pinned;
        levels.push([host, rig.device.info().total_memory - rig.device.free_memory()?]);
        if seconds.is_some() {
            let [host, device, pinned] =
                [host, levels[round as usize][1], stats.pinned_idle + stats.staging_pinned]
                    .map(|bytes| bytes / MIB);
            println!(
                "{} transfers, {} MiB checked; host {host}, pinned {pinned}, device {device} MiB",
                done[0],
                done[1] / MIB
            );
        }
    }
    // In a short run the other cases share the process.
    if seconds.is_some() {
        let most = |levels: &[[usize; 2]], kind: usize| {
            levels.iter().map(|level| level[kind]).max().unwrap()
        };
        assert!(
            (0..2).all(|kind| most(&levels[5..], kind) <= most(&levels[..5], kind) + SLACK),
            "{levels:?}"
        );
    }
    Ok(())
}

/// Left to adapt this threshold, glibc keeps up to 64 MiB of freed memory atop each arena, where
/// `malloc_trim` doesn't reach. Each arena that a new thread happens on would then read as a leak.
fn stop_malloc_hoarding() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets when free memory returns to the system.
    assert_eq!(unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, MIB as i32) }, 1);
}

fn resident_bytes() -> usize {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only returns free memory to the system.
    unsafe {
        libc::malloc_trim(0)
    };
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    // SAFETY: it only reads a setting.
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
        * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize
}

/// Takes some of `data` through the kernel and back, and returns how many elements that was.
fn transfer(rig: &Rig, data: &[u32], rng: &mut Rng) -> Result<usize> {
    let len = (data.len() as f64).powf(rng.f64()) as usize;
    let part = &data[rng.usize(..=data.len() - len)..][..len];
    let pinned = rng.bool().then(|| rig.device.pinned_from(part)).transpose()?;
    let source = pinned.as_deref().unwrap_or(part);
    let [up, down] = [(); 2].map(|()| any_stream(&rig.device, rng));
    let (up, down) = (up?, down?);
    let (mut buffer, mut back) = (rig.device.zeros(len)?, vec![0; len]);
    match rng.u8(..7) {
        0 => {
            up.copy(source, &mut buffer)?;
            rig.launch_affine(&up, buffer.as_view_mut(), 3, 0)?;
            back = down.download(&buffer)?;
        }
        1 => {
            let result = rig.device.pinned_zeros(len)?;
            let pending = up.scope(|s| {
                s.copy(source, &mut buffer)?;
                rig.launch_affine(&down, buffer.as_view_mut(), 3, 0)?;
                Ok(down.start_download(&buffer, result)?)
            })?;
            drop(buffer);
            back.copy_from_slice(&pending.wait()?);
        }
        2 => {
            let piece = rng.usize(len / 5000 + 1..=len);
            up.copy(Gather::new(source.chunks(piece)), &mut buffer)?;
            rig.launch_affine(&down, buffer.as_view_mut(), 3, 0)?;
            up.copy(&buffer, Scatter::new(back.chunks_mut(piece)))?;
        }
        3 => {
            back.copy_from_slice(source);
            let pipeline = Pipeline::new(&rig.device)
                .in_place(&mut back)
                .chunk_rows(len / rng.usize(1..20) + 1);
            pipeline.run(|chunk| rig.affine_chunk(chunk))?;
        }
        4 | 5 => {
            let upload = up.copy_async(source.to_vec(), buffer)?;
            if rng.u8(..8) == 0 {
                drop(down.upload_async(source.to_vec())?);
            }
            // At times the progress thread does it all.
            while rng.u8(..16) > 0 && !upload.is_complete()? {
                std::thread::sleep(Duration::from_micros(200));
            }
            let (_, mut buffer) = upload.wait()?;
            rig.launch_affine(&up, buffer.as_view_mut(), 3, 0)?;
            (_, back) = block_on(down.download_async(buffer)?)?;
        }
        _ => return shaped([&up, &down], source, rng),
    }
    assert_same(&back, &tripled(part));
    Ok(len)
}

fn any_stream(device: &Device, rng: &mut Rng) -> Result<Stream> {
    let priority = if rng.u8(..4) == 0 { Priority::High } else { Priority::Normal };
    if rng.u8(..16) == 0 {
        return Ok(device.legacy_stream());
    }
    device.stream_builder().priority(priority).blocking(rng.u8(..8) == 0).build()
}

/// Some columns of a matrix, perhaps transposed, go up packed and come down to where they were.
fn shaped([up, down]: [&Stream; 2], source: &[u32], rng: &mut Rng) -> Result<usize> {
    let pitch = (source.len() as f64).powf(rng.f64()) as usize;
    let (rows, width, is_turned) = (source.len() / pitch, rng.usize(1..=pitch), rng.bool());
    let columns = Layout::contiguous([rows, pitch])?.slice(1, ..width)?;
    let layout = if is_turned { columns.transpose() } else { columns };
    let (buffer, mut back) = (up.upload(layout.over(source))?, vec![0; source.len()]);
    let place = |at: usize| {
        if is_turned { at % rows * pitch + at / rows } else { at / width * pitch + at % width }
    };
    assert!(down.download(&buffer)?.into_iter().eq((0..layout.len()).map(|at| source[place(at)])));
    down.copy(&buffer, layout.over(&mut back))?;
    let expected = |at: usize| if at % pitch < width && at < rows * pitch { source[at] } else { 0 };
    assert!(back.into_iter().eq((0..source.len()).map(expected)));
    Ok(layout.len())
}
