//! Buffers, views, pools and what a device says of itself.

use gpuferry::{Device, DeviceSelector, Result};

use crate::rig::{KIB, MIB, Rig, assert_error, assert_same, random};

crate::cases![
    a_device_describes_itself,
    views_cover_the_elements_that_slices_would,
    bad_views_name_their_numbers,
    new_buffers_never_show_old_bytes,
    unwritten_pinned_memory_skips_the_zeroing,
    impossible_sizes_are_errors,
    pinned_sizes_are_not_rounded_up_far,
    pinned_memory_is_plain_host_memory,
    the_pinned_pool_keeps_to_its_budget,
    staging_pins_only_on_need_and_within_its_share,
    dropped_device_memory_is_released,
    a_buffer_on_two_streams_is_released_after_both,
    buffers_outlive_their_device,
];

fn a_device_describes_itself(rig: &Rig) -> Result<()> {
    let info = rig.device.info();
    assert!(!info.name.is_empty() && info.copy_engines >= 1);
    assert!((1..=info.total_memory).contains(&rig.device.free_memory()?));
    assert_eq!(info.driver_version.is_some_and(|version| version.major >= 12), rig.on_gpu());
    if let Some(ordinal) = info.ordinal {
        assert_eq!(&Device::list()?[ordinal], info);
        assert_error!(Device::cuda(999), NoSuchDevice, "999");
    }
    assert_error!(rig.open(Device::builder().workers(0)), InvalidArgument, "at least 1");
    assert_error!("gpu".parse::<DeviceSelector>(), InvalidArgument, "`gpu`", "auto");
    Ok(())
}

fn views_cover_the_elements_that_slices_would(rig: &Rig) -> Result<()> {
    let values: Vec<u32> = (0..10).collect();
    let mut buffer = rig.stream.upload(&values)?;
    assert_eq!(rig.stream.download(buffer.slice(2..=7)?.slice(1..)?)?, values[3..=7]);
    assert_eq!(rig.stream.download(buffer.split_at(4)?.1)?, values[4..]);
    assert_eq!(rig.stream.download(buffer.slice(2..4)?.cast::<u64>()?)?, [3 << 32 | 2]);
    assert_eq!(buffer.chunks(4)?.map(|chunk| chunk.len()).collect::<Vec<_>>(), [4, 4, 2]);
    for (chunk, value) in buffer.chunks_mut(4)?.zip(1..) {
        rig.stream.fill(chunk, value)?;
    }
    assert_eq!(rig.stream.download(&buffer)?, [1, 1, 1, 1, 2, 2, 2, 2, 3, 3]);
    Ok(())
}

fn bad_views_name_their_numbers(rig: &Rig) -> Result<()> {
    let mut buffer = rig.device.zeros::<u32>(10)?;
    assert_error!(buffer.slice(3..11), OutOfBounds, "3..11", "10");
    assert_error!(buffer.slice(..=usize::MAX), OutOfBounds);
    assert_error!(buffer.slice(11..), OutOfBounds);
    assert_error!(buffer.split_at_mut(11), OutOfBounds);
    assert_error!(buffer.chunks(0), InvalidArgument);
    assert_error!(buffer.slice(..3)?.cast::<u64>(), InvalidArgument, "12 bytes");
    assert_error!(buffer.slice(1..3)?.cast::<u64>(), InvalidArgument, "alignment 8");
    Ok(())
}

fn new_buffers_never_show_old_bytes(rig: &Rig) -> Result<()> {
    for len in [100, 40 * MIB] {
        let old = vec![0xFFu8; len];
        drop((rig.stream.upload(&old)?, rig.device.pinned_from(&old)?));
        let idle = rig.device.memory_stats().pinned_idle;
        let pinned = rig.device.pinned_zeros::<u8>(len)?;
        assert!(rig.device.memory_stats().pinned_idle < idle, "the block was not reused");
        assert_same(&pinned, &vec![0; len]);
        assert_same(&rig.stream.download(&rig.device.zeros::<u8>(len)?)?, &vec![0; len]);
    }
    Ok(())
}

fn unwritten_pinned_memory_skips_the_zeroing(rig: &Rig) -> Result<()> {
    drop(rig.device.pinned_from(&[7u8; 100])?);
    // SAFETY: the old bytes are this test's own.
    assert_eq!(*unsafe { rig.device.pinned_unwritten::<u8>(100) }?, [7; 100]);
    Ok(())
}

fn impossible_sizes_are_errors(rig: &Rig) -> Result<()> {
    assert_error!(rig.device.zeros::<u64>(usize::MAX), InvalidArgument, "18446744073709551615");
    assert_error!(rig.device.pinned_zeros::<u64>(usize::MAX), InvalidArgument);
    assert_error!(rig.device.zeros::<u8>(1 << 50), OutOfDeviceMemory, "1125899906842624");
    assert_error!(rig.device.pinned_zeros::<u8>(1 << 50), PinnedBudgetExceeded, "1125899906842624");
    let unlimited = rig.open(Device::builder().pinned_budget(usize::MAX))?;
    assert_error!(unlimited.pinned_zeros::<u8>(isize::MAX as usize), OutOfHostMemory);
    assert_eq!(rig.stream.download(&rig.stream.upload(&[1])?)?, [1]);
    Ok(())
}

fn pinned_sizes_are_not_rounded_up_far(rig: &Rig) -> Result<()> {
    let (len, device) =
        (1024 * MIB + 4 * KIB, rig.open(Device::builder().pinned_budget(2048 * MIB))?);
    let _buffer = device.pinned_zeros::<u8>(len)?;
    assert!((len..len + len / 50).contains(&device.memory_stats().pinned_in_use));
    Ok(())
}

/// Write-combined memory, which the CPU reads slowly, would be a shared mapping of the driver's.
fn pinned_memory_is_plain_host_memory(rig: &Rig) -> Result<()> {
    let buffer = rig.device.pinned_from(&vec![1u8; 8 * MIB])?;
    let holds_it = |line: &&str| {
        let [start, end] = [0, 1]
            .map(|at| usize::from_str_radix(line.split([' ', '-']).nth(at).unwrap(), 16).unwrap());
        (start..end).contains(&buffer.as_ptr().addr())
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mapping = maps.lines().find(holds_it).unwrap();
    assert!(mapping.contains(" rw-p ") && !mapping.contains('/'), "{mapping}");
    Ok(())
}

fn the_pinned_pool_keeps_to_its_budget(rig: &Rig) -> Result<()> {
    let device = rig.open(Device::builder().pinned_budget(32 * MIB))?;
    let mut sizes = fastrand::Rng::with_seed(4);
    for _ in 0..100 {
        let _buffer = device.pinned_zeros::<u8>(sizes.usize(1..6 * MIB))?;
        let stats = device.memory_stats();
        assert!(
            stats.pinned_in_use + stats.pinned_idle + stats.staging_reserved <= 32 * MIB,
            "{stats:?}"
        );
    }
    let room = 32 * MIB - device.memory_stats().staging_reserved;
    let all = device.pinned_zeros::<u8>(room)?;
    assert_error!(device.pinned_zeros::<u8>(1), PinnedBudgetExceeded, &room.to_string());
    drop(all);
    assert_eq!(device.memory_stats().pinned_idle, room);
    device.trim()?;
    assert_eq!((device.memory_stats().pinned_idle, device.memory_stats().pinned_in_use), (0, 0));
    Ok(())
}

fn staging_pins_only_on_need_and_within_its_share(rig: &Rig) -> Result<()> {
    let values = random::<u8>(160 * MIB, 5);
    for _ in 0..2 {
        assert_eq!(rig.device.memory_stats().staging_pinned, 0);
        assert_same(&rig.stream.download(&rig.stream.upload(&values)?)?, &values);
        let stats = rig.device.memory_stats();
        assert!(
            (1..=stats.staging_reserved).contains(&stats.staging_pinned)
                && stats.staging_reserved <= 128 * MIB
        );
        rig.device.trim()?;
    }
    Ok(())
}

fn dropped_device_memory_is_released(rig: &Rig) -> Result<()> {
    let mut buffer = rig.device.zeros::<u8>(MIB)?;
    let gate = rig.gate(&rig.stream)?;
    rig.stream.fill(&mut buffer, 1)?;
    drop(buffer);
    let while_pending = rig.device.memory_stats().device_in_use;
    if gate.open() {
        assert_eq!(while_pending, MIB);
    }
    rig.device.trim()?;
    assert_eq!(rig.device.memory_stats().device_in_use, 0);
    Ok(())
}

fn a_buffer_on_two_streams_is_released_after_both(rig: &Rig) -> Result<()> {
    let other = rig.device.stream()?;
    for (slow, fast) in [(&rig.stream, &other), (&other, &rig.stream)] {
        let mut buffer = rig.stream.upload(&[0u8; 512])?;
        let (front, back) = buffer.split_at_mut(256)?;
        let gate = rig.gate(slow)?;
        rig.stream.fill(front, 1)?;
        other.fill(back, 2)?;
        drop(buffer);
        fast.synchronize()?;
        let while_pending = rig.device.memory_stats().device_in_use;
        assert!(!gate.open() || while_pending == 512);
        slow.synchronize()?;
        assert_eq!(rig.device.memory_stats().device_in_use, 0);
    }
    Ok(())
}

fn buffers_outlive_their_device(rig: &Rig) -> Result<()> {
    let device = rig.open(Device::builder())?;
    let (stream, mut pinned, buffer) =
        (device.stream()?, device.pinned_from(&[1u8; 9])?, device.zeros::<u8>(9)?);
    drop(device);
    stream.copy(&buffer, &mut pinned)?;
    drop(stream);
    assert_eq!(*pinned, [0; 9]);
    Ok(())
}
